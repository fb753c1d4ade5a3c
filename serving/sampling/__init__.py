"""Choosing tokens from the target's logits, and verifying drafts against them."""
