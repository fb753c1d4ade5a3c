# @package _global_
# Prompt lookup: ten tokens from earlier in the request.
draft:
  sources: [lookup]
  policy: levels
  width: 1
  depth: 10
  max_rows: 11
  tune: false
train:
  enabled: false
