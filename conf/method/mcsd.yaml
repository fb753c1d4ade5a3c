# @package _global_
# MCSD: several draws for each place. A seed no longer fixes the text.
draft:
  sources: [head]
  policy: sampled
  verifier: rejection
  width: 4
  depth: 3
  max_rows: 21
  tune: false
