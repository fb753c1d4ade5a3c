"""Finding, checking and reading checkpoints."""
