# @package _global_
# Token Recycling: the token table, in a fixed shape.
draft:
  sources: [table]
  policy: fixed
  width: 8
  depth: 6
  max_rows: 80
  tune: false
train:
  enabled: false
