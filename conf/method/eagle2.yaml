# @package _global_
# EAGLE-2: the head's tree, grown level by level from the likeliest nodes.
draft:
  sources: [head]
  policy: levels
  width: 10
  depth: 6
  max_rows: 60
  tune: false
