# @package _global_
# SpecExec: a very large tree of the head's likeliest nodes.
draft:
  sources: [head]
  policy: best_first
  width: 16
  depth: 16
  max_rows: 256
  tune: false
