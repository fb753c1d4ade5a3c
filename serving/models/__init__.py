"""The target and drafter networks, and their checkpoints."""
