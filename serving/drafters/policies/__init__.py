"""Where release 0.1 kept its policies."""
