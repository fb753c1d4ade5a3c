# @package _global_
# DEL: the target drafts with an early exit, which is chosen as it runs.
draft:
  sources: [early_exit]
  policy: levels
  width: 1
  depth: 18
  max_rows: 19
  tune: false
train:
  enabled: false
