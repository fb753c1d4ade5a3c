"""Distilling drafters from traces, and deciding which to promote."""
