# @package _global_
# Hydra: heads that see the tokens before them.
draft:
  sources: [head]
  head: hydra
  policy: fixed
  width: 10
  depth: 4
  max_rows: 64
  tune: false
train:
  unroll: 4
  learning_rate: 0.0005
