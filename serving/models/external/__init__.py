"""Targets that another library or server runs, so that a drafter can be trained for any model."""
