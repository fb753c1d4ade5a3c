# @package _global_
# EasySpec: draft.model alone, with its attention layers always in groups over the ranks.
defaults:
  - osd
draft:
  layer_groups: [4, 2]
