"""Runs the engine and the trainer on Ray: their placement, their lifetime and the calls to them."""

import gc

# Every process of ours imports this first. At Python's own threshold, a quarter of the time to
# import torch and the rest goes to looking for garbage.
gc.set_threshold(20_000)
