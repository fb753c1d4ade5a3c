# @package _global_
# RASD: the head's tree, fused with one from draft.corpus.
draft:
  sources: [head, corpus]
  policy: fused
  width: 8
  depth: 6
  max_rows: 60
  tune: false
