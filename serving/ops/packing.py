"""Lays weights out as the C kernels read them (see csrc/ops.h)."""

import contextlib
import ctypes
import mmap

import torch
from torch import Tensor
from torch.nn import functional

from serving.ops.quantise import pad_inputs, quantise

FORMATS = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2, torch.int8: 3}
CHUNK_BYTES = 64 << 20


def huge_pages(size: int) -> Tensor:
    """Zeroed bytes that take memory only once touched, on huge pages where the system has them."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def release_freed_memory() -> None:
    """Packing makes short-lived copies, which glibc would otherwise keep from the system."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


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


def panels(matrix: Tensor, lanes: int, gated: bool) -> Tensor:
    """[outputs, inputs] as [panel, half, lane, inputs]. A gated panel's halves are gate and up."""

    def groups(rows: Tensor, size: int) -> Tensor:
        missing = -len(rows) % size
        return (functional.pad(rows, (0, 0, 0, missing)) if missing else rows).unflatten(
            0, (-1, size)
        )

    if gated:
        return torch.stack([groups(half, lanes) for half in matrix.chunk(2)], 1)
    return groups(matrix, 2 * lanes).unflatten(1, (2, lanes))


def pack(weight: Tensor, lanes: int, gated: bool) -> Tensor:
    split = panels(pad_inputs(weight), lanes, gated)
    return (
        split.permute(0, 3, 2, 1) if weight.dtype == torch.bfloat16 else split.permute(0, 3, 1, 2)
    )


def pack_int8(weight: Tensor, lanes: int, gated: bool) -> Tensor:
    """[panel, block, bytes]: a block's scales, then its values."""
    parts = [quantise(rows) for rows in weight.split(1024)]  # keeps the float32 copies small
    values = panels(torch.cat([values for values, _ in parts]).flatten(1), lanes, gated)
    scales = panels(torch.cat([scales for _, scales in parts]).flatten(1), lanes, gated)
    scales = scales.permute(0, 3, 2, 1).contiguous().flatten(2).view(torch.int8)
    return torch.cat([scales, values.permute(0, 3, 1, 2).reshape(*scales.shape[:2], -1)], 2)
