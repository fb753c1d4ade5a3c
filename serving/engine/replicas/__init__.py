"""What several replicas of the engine need: routing, what they share, and their totals."""
