# @package _global_
# CodeSwift: retrieval from past replies, or else from the folders in draft.corpus.
draft:
  sources: [history, code]
  policy: first
  width: 8
  depth: 10
  threshold: 0.5
  max_rows: 64
  tune: false
train:
  enabled: false
