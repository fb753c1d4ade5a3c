# @package _global_
# SpecDec++: the head's chain, until a rejection is predicted.
draft:
  sources: [head]
  policy: predicted_risk
  depth: 20
  threshold: 0.7
  max_rows: 21
  tune: false
