# @package _global_
# The suffix indexes alone. Nothing is trained.
draft:
  sources: [request, history]
train:
  enabled: false
