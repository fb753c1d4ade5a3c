"""The traces that the trainer learns from."""
