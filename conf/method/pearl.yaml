# @package _global_
# PEARL: draft.model drafts while the target verifies.
defaults:
  - osd
draft:
  sources: [model_ahead]
  policy: levels
  width: 1
  depth: 8
  max_rows: 9
  tune: false
