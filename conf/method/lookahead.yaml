# @package _global_
# Lookahead decoding: n-grams from a Jacobi iteration in the target's pass.
draft:
  sources: [lookahead]
  policy: levels
  width: 16
  depth: 7
  max_rows: 31
  tune: false
train:
  enabled: false
