"""Lays weights out as the C kernels read them (see csrc/ops.h)."""

import torch
from torch import Tensor
from torch.nn import functional

from serving.ops.quant.int8 import pad_inputs, quantise

FORMATS = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2, torch.int8: 3}
BF16_PAIRS = 4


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


def pack_pairs(weight: Tensor, lanes: int, gated: bool) -> Tensor:
    return panels(pad_inputs(weight), lanes, gated).unflatten(3, (-1, 2)).permute(0, 3, 1, 2, 4)


def pack_int8(weight: Tensor, lanes: int, gated: bool) -> Tensor:
    """[panel, block, bytes]: a block's scales, then its values."""
    parts = [quantise(rows) for rows in weight.split(1024)]  # keeps the float32 copies small
    values = panels(torch.cat([values for values, _ in parts]).flatten(1), lanes, gated)
    scales = panels(torch.cat([scales for _, scales in parts]).flatten(1), lanes, gated)
    scales = scales.permute(0, 3, 2, 1).contiguous().flatten(2).view(torch.int8)
    return torch.cat([scales, values.permute(0, 3, 1, 2).reshape(*scales.shape[:2], -1)], 2)
