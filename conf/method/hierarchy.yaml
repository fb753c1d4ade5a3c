# @package _global_
# Hierarchy Drafting: retrieval from the request, then past replies, then draft.corpus.
draft:
  sources: [request, history, corpus]
  policy: hierarchy
  width: 7
  depth: 4
  max_rows: 29
  tune: false
train:
  enabled: false
