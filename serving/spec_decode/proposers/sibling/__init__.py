"""Drafts with a sibling, for which the proposers that cost nothing draft in turn."""
