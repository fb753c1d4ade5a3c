# @package _global_
# DuoDecoding: the same on the CPU, with several sequences where it is unsure.
defaults:
  - osd
draft:
  sources: [model_ahead]
  device: cpu
  policy: levels
  width: 3
  depth: 12
  max_rows: 13
  tune: false
