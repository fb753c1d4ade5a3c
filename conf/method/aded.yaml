# @package _global_
# ADED: Monte Carlo tree search over the token table.
draft:
  sources: [table]
  policy: rollouts
  width: 8
  depth: 4
  max_rows: 24
  tune: false
train:
  enabled: false
