"""Thin Ray shells: placement, lifetime and messages."""
