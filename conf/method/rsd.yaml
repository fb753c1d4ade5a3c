# @package _global_
# RSD: children sampled without replacement. A seed no longer fixes the text.
draft:
  sources: [head]
  policy: sampled
  verifier: distinct
  width: 4
  depth: 3
  max_rows: 21
  tune: false
