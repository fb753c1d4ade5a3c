"""Writes drafters in the forms that other servers load."""
