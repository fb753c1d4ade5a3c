"""Runs the engine and the trainer on Ray: their placement, their lifetime and the calls to them."""

import atexit
import gc

# Every process of ours imports this first. At Python's own threshold, a quarter of the time to
# import torch and the rest goes to looking for garbage.
gc.set_threshold(20_000)
# Python would also spend a second on its way out, taking those libraries' objects apart.
atexit.register(gc.freeze)
