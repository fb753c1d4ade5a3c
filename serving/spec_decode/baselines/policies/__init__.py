"""Published ways to shape a draft tree. `width`, `depth` and `threshold` are keys of `draft`."""
