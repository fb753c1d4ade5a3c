# @package _global_
# EAGLE-2: the head, level by level.
draft:
  sources: [head]
  policy: levels
  width: 10
  depth: 6
  max_rows: 60
  tune: false
