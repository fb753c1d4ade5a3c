# @package _global_
# DFlash, and ParallelSpec and PARD before it: a head that drafts a block of tokens in one pass.
draft:
  sources: [head]
  head: block
  policy: levels
  width: 1
  depth: 4
  max_rows: 5
  tune: false
train:
  unroll: 4
  learning_rate: 0.0005
