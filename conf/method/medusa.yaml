# @package _global_
# Medusa: a head for each depth.
draft:
  sources: [head]
  head: medusa
  policy: fixed
  width: 10
  depth: 4
  max_rows: 64
  tune: false
train:
  unroll: 4
  learning_rate: 0.0005
