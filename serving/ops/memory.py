"""Allocates weights and caches on huge pages, and returns freed memory to the system."""

import contextlib
import ctypes
import mmap

import torch
from torch import Tensor

CHUNK_BYTES = 64 << 20
CACHE_LINE = 64
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_MAX = -1, -2, -4  # as in malloc.h


def release_freed_memory() -> None:
    """Return free heap memory to the system.

    glibc otherwise keeps the holes left by short-lived tensors of many sizes: gigabytes, in time.
    """
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """Have freed memory stay in the heap until `release_freed_memory`.

    glibc otherwise unmaps each large tensor, and a training step spends half its time on the page
    faults of the next.
    """
    with contextlib.suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(M_TOP_PAD, 64 << 20)  # the size of a thread's heaps, which then stay mapped


def huge_pages(size: int) -> Tensor:
    """Allocate zeroed bytes, on huge pages if possible. They take memory only once touched."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class Arena:
    """Places matrices end to end, so that small ones share huge pages and a pass reads forwards."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def place(self, tensor: Tensor) -> Tensor:
        """Copy a tensor into the arena, starting on a cache line."""
        size = -(-tensor.nbytes // CACHE_LINE) * CACHE_LINE
        if size > len(self._free):
            self._free = huge_pages(max(size, CHUNK_BYTES))
        storage = self._free[: tensor.nbytes]
        self._free = self._free[size:]
        return storage.view(tensor.dtype).view(tensor.shape).copy_(tensor)
