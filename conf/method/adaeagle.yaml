# @package _global_
# AdaEAGLE: the head's chain, of a predicted length.
draft:
  sources: [head]
  policy: predicted_length
  depth: 8
  max_rows: 9
  tune: false
