# @package _global_
# Staged Speculative Decoding: the token table drafts for draft.model.
defaults:
  - osd
draft:
  sources: [model_tree, table]
  policy: staged
  width: 2
  depth: 6
  max_rows: 13
  tune: false
