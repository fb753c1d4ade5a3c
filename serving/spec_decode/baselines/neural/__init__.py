"""Proposers that run a language model: the target itself, or a draft model."""
