"""Proposers that look continuations up in text."""
