# @package _global_
# Sequoia: the head, in a shape fitted to its acceptance and to this machine.
draft:
  sources: [head]
  policy: fitted
  width: 8
  depth: 10
  max_rows: 128
  tune: false
