# @package _global_
# OPT-Tree: the head's tree, deepened while a level adds enough expected tokens.
draft:
  sources: [head]
  policy: gainful
  width: 16
  depth: 10
  threshold: 0.2
  max_rows: 50
  tune: false
