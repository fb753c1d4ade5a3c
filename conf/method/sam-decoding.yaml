# @package _global_
# SAM-Decoding: a long match if there is one, and else the token table.
draft:
  sources: [automaton, table]
  policy: first
  width: 4
  depth: 40
  max_rows: 41
  tune: false
train:
  enabled: false
