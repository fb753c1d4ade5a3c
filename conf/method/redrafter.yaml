# @package _global_
# ReDrafter: a recurrent head, with beams.
draft:
  sources: [head]
  head: redrafter
  policy: beam
  width: 8
  depth: 4
  max_rows: 33
  tune: false
train:
  unroll: 4
  learning_rate: 0.0005
