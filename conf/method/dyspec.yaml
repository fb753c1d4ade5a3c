# @package _global_
# DySpec: the head's tree, grown one node at a time.
draft:
  sources: [head]
  policy: slots
  width: 8
  depth: 16
  max_rows: 64
  tune: false
