# @package _global_
# SAM-Decoding: copies after a long match if there is one, or else uses the token table.
draft:
  sources: [automaton, table]
  policy: first
  width: 4
  depth: 40
  max_rows: 41
  tune: false
train:
  enabled: false
