# @package _global_
# QuantSpec: a copy of the target with int8 weights drafts.
draft:
  sources: [quantised]
  policy: levels
  width: 1
  depth: 4
  max_rows: 5
  tune: false
train:
  enabled: false
