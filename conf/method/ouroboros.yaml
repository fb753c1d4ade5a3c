# @package _global_
# Ouroboros: phrases speed up draft.model, and lengthen its draft.
defaults:
  - osd
draft:
  sources: [model_tree, table]
  policy: extended
  width: 3
  depth: 6
  max_rows: 19
  tune: false
