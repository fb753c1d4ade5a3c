# @package _global_
# The MLP speculator: a state that takes in each drafted token.
draft:
  sources: [head]
  head: mlp
  policy: beam
  width: 5
  depth: 4
  max_rows: 21
  tune: false
train:
  unroll: 4
  learning_rate: 0.0005
