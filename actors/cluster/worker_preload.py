"""What each worker of a private Ray imports as it starts, while it has no actor yet."""

import importlib
import os

# Ray sets this once it gives a worker its actor, but OpenMP reads it when it is loaded.
os.environ.setdefault("OMP_NUM_THREADS", "1")
importlib.import_module("torch")  # which leaves CUDA alone, so Ray can still choose the devices
