# @package _global_
# DReSD: retrieval from past replies by the target's state.
draft:
  sources: [nearest]
  policy: levels
  width: 8
  depth: 10
  max_rows: 32
  tune: false
train:
  enabled: false
