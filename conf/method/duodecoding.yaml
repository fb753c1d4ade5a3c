# @package _global_
# DuoDecoding: draft.model drafts several chains on the CPU while the target verifies.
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
