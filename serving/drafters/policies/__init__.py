"""Names of release 0.1."""
