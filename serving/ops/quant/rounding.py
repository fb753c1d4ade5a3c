"""Rounds a float matrix to 4, 5 or 8 bits, exactly as GGUF's Q4_0, Q5_0 and Q8_0 do."""

from collections.abc import Callable

import torch
from torch import Tensor

from serving.ops.quant.int8 import CHUNK_ROWS, pad_inputs
from serving.ops.quant.matrix import BLOCK, Encoding, QuantisedMatrix, Scales


def round_to_int4(weight: Tensor) -> QuantisedMatrix:
    return _round_to_few_bits(weight, Encoding.INT4)


def round_to_int5(weight: Tensor) -> QuantisedMatrix:
    return _round_to_few_bits(weight, Encoding.INT5)


def round_to_int8(weight: Tensor) -> QuantisedMatrix:
    """Give each block's largest weight a level of 127 in size, and round halves away from zero."""

    def round_blocks(blocks: Tensor) -> tuple[Tensor, Tensor]:
        scale = blocks.abs().amax(2, keepdim=True) / 127
        levels = blocks * _inverse(scale)
        return levels.trunc() + (2 * levels.frac()).trunc() + 128, scale

    return _round(weight, round_blocks, Encoding.INT8)


def _round_to_few_bits(weight: Tensor, encoding: Encoding) -> QuantisedMatrix:
    """Give each block's largest weight the lowest level, and round the others to the nearest."""
    zero = 2 ** (encoding.bits - 1)

    def round_blocks(blocks: Tensor) -> tuple[Tensor, Tensor]:
        scale = blocks.gather(2, blocks.abs().argmax(2, keepdim=True)) / -zero
        return (blocks * _inverse(scale) + (zero + 0.5)).clamp_max(2 * zero - 1), scale

    return _round(weight, round_blocks, encoding)


def _inverse(scale: Tensor) -> Tensor:
    return scale.reciprocal().nan_to_num(posinf=0, neginf=0)


def _round(
    weight: Tensor, round_blocks: Callable[[Tensor], tuple[Tensor, Tensor]], encoding: Encoding
) -> QuantisedMatrix:
    codes, scales = [], []
    for rows in weight.split(CHUNK_ROWS):
        rounded, scale = round_blocks(pad_inputs(rows).float().unflatten(1, (-1, BLOCK)))
        codes.append(rounded.to(torch.uint8).flatten(1)[:, : weight.shape[1]])
        scales.append(scale[..., 0].half())
    zero = 2 ** (encoding.bits - 1)
    return QuantisedMatrix(torch.cat(codes), encoding, Scales(torch.cat(scales), BLOCK), zero)
