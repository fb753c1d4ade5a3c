# @package _global_
# A sampled chain, verified by p/q rejection. A seed no longer fixes the text.
draft:
  sources: [head]
  policy: sampled
  verifier: rejection
  width: 1
  depth: 4
  max_rows: 5
  tune: false
