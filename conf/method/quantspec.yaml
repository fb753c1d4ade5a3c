# @package _global_
# QuantSpec: the target with int8 weights.
draft:
  sources: [quantised]
  policy: levels
  width: 1
  depth: 4
  max_rows: 5
  tune: false
train:
  enabled: false
