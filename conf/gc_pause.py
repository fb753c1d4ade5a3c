"""Pauses the cycle collector: to import a large library, or to capture a CUDA graph."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """Turn the cycle collector off for a while, in the whole process.

    Importing MLflow or DeepSpeed makes so many lasting objects that it sets off several full
    collections, which free almost nothing.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
