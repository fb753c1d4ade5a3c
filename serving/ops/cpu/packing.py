"""Packs weight matrices into the layouts that the float kernels read (see csrc/ops.h).

A panel is the weights of `2 * lanes` outputs, which a kernel computes in two vector registers.
"""

from collections.abc import Sequence
from enum import IntEnum

import torch
from torch import Tensor
from torch.nn import functional

from serving.ops.quant.int8 import pad_inputs, quantise
from serving.ops.quant.matrix import BLOCK, QuantisedMatrix

FP8_GAIN = 256  # the kernel reads each value as this much smaller


class Format(IntEnum):
    """As `enum Format` in csrc/ops.h."""

    BF16 = 0
    F16 = 1
    F32 = 2
    INT8 = 3
    BF16_PAIRS = 4  # for AVX-512's bfloat16 dot product, which takes two inputs at a time
    FP8 = 5


FLOAT_FORMATS = {torch.bfloat16: Format.BF16, torch.float16: Format.F16, torch.float32: Format.F32}


def pack(weight: Tensor, format_: Format, lanes: int, gated: bool) -> Tensor:
    """Lay out an [outputs, inputs] matrix in the order in which the kernel reads it."""
    if format_ is Format.INT8:
        return _pack_int8(weight, lanes, gated)
    split = panels(pad_inputs(weight), lanes, gated)
    if format_ is Format.BF16_PAIRS:  # [panel, input pair, half, lane, 2]
        return split.unflatten(3, (-1, 2)).permute(0, 3, 1, 2, 4)
    if format_ is Format.BF16:  # [panel, input, lane, half]: one 32-bit word holds both halves
        return split.permute(0, 3, 2, 1)
    return split.permute(0, 3, 1, 2)  # [panel, input, half, lane]


def pack_fp8(weights: Sequence[QuantisedMatrix], lanes: int, gated: bool) -> Tensor:
    """Lay out [panel, block, bytes], where a block's bytes are its scales, then its values."""
    inputs = weights[0].shape[1]
    codes = panels(pad_inputs(torch.cat([weight.codes for weight in weights])), lanes, gated)
    scales = torch.cat([weight.scale.values(BLOCK, inputs) for weight in weights]) * FP8_GAIN
    scale_bytes = panels(scales, lanes, gated).permute(0, 3, 1, 2).contiguous().view(torch.uint8)
    code_bytes = codes.permute(0, 3, 2, 1).reshape(*scale_bytes.shape[:2], -1)
    return torch.cat([scale_bytes.flatten(2), code_bytes], 2)


def panels(matrix: Tensor, lanes: int, gated: bool) -> Tensor:
    """Reshape [outputs, inputs] to [panel, half, lane, inputs], padding the outputs with zeros.

    In a gated layer, a panel's first half is gate outputs and its second half their up outputs.
    """
    if gated:
        return torch.stack([_group_rows(half, lanes) for half in matrix.chunk(2)], 1)
    return _group_rows(matrix, 2 * lanes).unflatten(1, (2, lanes))


def _group_rows(matrix: Tensor, size: int) -> Tensor:
    missing = -len(matrix) % size
    if missing:
        matrix = functional.pad(matrix, (0, 0, 0, missing))
    return matrix.unflatten(0, (-1, size))


def _pack_int8(weight: Tensor, lanes: int, gated: bool) -> Tensor:
    """Quantise to [panel, block, bytes], where a block's bytes are its scales, then its values."""
    values, scales = quantise(weight)
    values = panels(values.flatten(1), lanes, gated)
    scales = panels(scales.flatten(1), lanes, gated)
    scale_bytes = scales.permute(0, 3, 2, 1).contiguous().flatten(2).view(torch.int8)
    value_bytes = values.permute(0, 3, 1, 2).reshape(*scale_bytes.shape[:2], -1)
    return torch.cat([scale_bytes, value_bytes], 2)
