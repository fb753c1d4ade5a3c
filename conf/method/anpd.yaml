# @package _global_
# ANPD: a chain from the request's own n-gram counts.
draft:
  sources: [ngram]
  policy: levels
  width: 1
  depth: 7
  max_rows: 8
  tune: false
train:
  enabled: false
