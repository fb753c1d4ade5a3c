"""Getting memory from the system, and giving it back."""

import contextlib
import ctypes
import mmap

import torch
from torch import Tensor

CHUNK_BYTES = 64 << 20


def release_freed_memory() -> None:
    """glibc keeps the holes left by short-lived tensors of many sizes: gigabytes, in time."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def huge_pages(size: int) -> Tensor:
    """Zeroed bytes that take memory only once touched, on huge pages where the system has them."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class Arena:
    """Places matrices end to end, so that small ones share huge pages and a pass reads forwards."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def place(self, tensor: Tensor) -> Tensor:
        size = -(-tensor.nbytes // 64) * 64
        if size > len(self._free):
            self._free = huge_pages(max(size, CHUNK_BYTES))
        room, self._free = self._free[: tensor.nbytes], self._free[size:]
        return room.view(tensor.dtype).view(tensor.shape).copy_(tensor)
