"""Thin Ray shells: placement, lifetime and messages."""

import gc

# Every process of ours imports this first. At Python's own threshold, a quarter of the time to
# import torch and the rest goes to looking for garbage.
gc.set_threshold(20_000)
