# @package _global_
# No speculation.
draft:
  sources: []
train:
  enabled: false
