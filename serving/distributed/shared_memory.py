"""Collectives between the ranks of one host. They are kernels, so a recorded pass can hold them.

Importing this raises ImportError if the C extensions were not built.
"""

import mmap
import os
import weakref
from collections.abc import Sequence
from ctypes import Structure, addressof, c_char, c_int, c_int32, c_void_p
from pathlib import Path

from torch import Tensor

from serving.distributed import _exchange
from serving.ops.cpu.program import Op, Placeholder

SLOT_FLOATS = 1 << 16  # small enough to stay in cache; a larger tensor takes several rounds
COUNTER_BYTES = 64

ALL_REDUCE, ALL_GATHER = _exchange.kernels()


class Link(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("counters", "slots")),
        *((name, c_int) for name in ("rank", "size", "slot_floats", "file", "lost")),
    )


class Collective(Structure):
    _fields_ = (("link", c_void_p), ("widths", c_void_p))


def create_file(path: Path, ranks: int) -> None:
    """Make the file that the ranks map. Its memory is taken now, or using it could kill them."""
    file = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    try:
        os.posix_fallocate(file, 0, ranks * (COUNTER_BYTES + 2 * 4 * SLOT_FLOATS))
    finally:
        os.close(file)


class SharedMemory:
    """One rank's end. It takes dense float32 matrices, or their placeholders."""

    def __init__(self, path: Path, rank: int, size: int) -> None:
        file = os.open(path, os.O_RDWR)
        weakref.finalize(self, os.close, file)
        _exchange.lock_byte(file, rank)
        self._memory = mmap.mmap(file, 0)
        start = addressof(c_char.from_buffer(self._memory))
        self._link = Link(start, start + size * COUNTER_BYTES, rank, size, SLOT_FLOATS, file)
        self._size = size

    def all_reduce(self, own: Tensor) -> Tensor:
        width = own.width if isinstance(own, Placeholder) else own.shape[1]
        return self._run(ALL_REDUCE, own, [width] * self._size, outputs=width)

    def all_gather_columns(self, own: Tensor, widths: Sequence[int]) -> Tensor:
        return self._run(ALL_GATHER, own, widths, outputs=sum(widths))

    def check(self) -> None:
        """Raise if a rank has gone. Kernels cannot, so their results are then meaningless."""
        if self._link.lost:
            raise ConnectionError(f"rank {self._link.lost - 1} has gone")

    def _run(self, kernel: int, own: Tensor, widths: Sequence[int], outputs: int) -> Tensor:
        array = (c_int32 * len(widths))(*widths)
        layer = Collective(addressof(self._link), addressof(array))
        op = Op(kernel, layer, widths[self._link.rank], outputs, memory=(array, self))
        result = op(own.contiguous())
        self.check()
        return result
