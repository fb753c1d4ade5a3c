"""Proposers that run a network: the target itself, a light head or a draft model."""
