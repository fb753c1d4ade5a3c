# @package _global_
# CLaSp: the target drafts, skipping the layers that matter least to the newest token.
draft:
  sources: [planned_skips]
  policy: confident
  width: 1
  depth: 8
  threshold: 0.7
  max_rows: 9
  tune: false
train:
  enabled: false
