"""Learning from logged requests."""
