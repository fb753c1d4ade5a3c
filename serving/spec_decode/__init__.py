"""Speculative decoding: proposing draft tokens, merging them into a tree, and tuning its size."""
