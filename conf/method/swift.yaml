# @package _global_
# SWIFT: the target drafts, skipping a set of sublayers that it searches for as it runs.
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
