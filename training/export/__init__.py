"""Drafters as folders that other servers load."""
