"""The operator's routes, metrics and status page."""
