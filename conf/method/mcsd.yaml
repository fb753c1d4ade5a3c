# @package _global_
# MCSD: several sampled children for each node. A seed no longer fixes the text.
draft:
  sources: [head]
  policy: sampled
  verifier: rejection
  width: 4
  depth: 3
  max_rows: 21
  tune: false
