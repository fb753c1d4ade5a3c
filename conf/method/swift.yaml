# @package _global_
# SWIFT: the target without the sublayers that a search finds it can spare.
draft:
  sources: [searched_skips]
  policy: confident
  width: 10
  depth: 25
  threshold: 0.3
  max_rows: 64
  tune: false
train:
  enabled: false
