# @package _global_
# Online speculative decoding: draft.model alone, distilled from the traffic.
draft:
  sources: [model]
train:
  epochs: 2.0
  batch_tokens: 192
  learning_rate: 0.001
