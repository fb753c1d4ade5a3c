# @package _global_
# DDD: EAGLE-2 with a depth that follows the beam's probability.
draft:
  sources: [head]
  policy: beam_mass
  width: 10
  depth: 11
  threshold: 0.74
  max_rows: 60
  tune: false
