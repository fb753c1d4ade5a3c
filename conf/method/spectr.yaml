# @package _global_
# SpecTr: sampled children, verified by K-SEQ. A seed no longer fixes the text.
draft:
  sources: [head]
  policy: sampled
  verifier: kseq
  width: 4
  depth: 3
  max_rows: 21
  tune: false
