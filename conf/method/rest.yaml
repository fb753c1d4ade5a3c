# @package _global_
# REST: retrieval from draft.corpus.
draft:
  sources: [corpus]
  policy: levels
  width: 16
  depth: 10
  max_rows: 64
  tune: false
train:
  enabled: false
