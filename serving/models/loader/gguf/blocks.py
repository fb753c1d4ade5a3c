"""Unpacks the bytes of each GGUF tensor type, without loss.

A quantised row is a run of blocks of 32 weights, or of 256 for the K-quants and IQ4_XS. Each
function here takes uint8 [rows, blocks, bytes of a block].
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from serving.ops.quant.matrix import BLOCK, Encoding, QuantisedMatrix, Scales, mxfp4_matrix

SUPER_BLOCK = 256


def _bit_fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Split bytes into fields of `bits` bits, and return them as [rows, fields].

    Each `run` of bytes gives its lowest fields first, then its next lowest, and so on.
    """
    runs = packed.unflatten(2, (-1, run))
    fields = [(runs >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack(fields, 3).flatten(1)


def _scales(halves: Tensor, span: int = BLOCK) -> Scales:
    """Read one float16 from each block."""
    return Scales(halves.flatten(1).clone().view(torch.float16), span)


def _two_levels(halves: Tensor, fine: Tensor, fine_group: int = BLOCK) -> Scales:
    fine = fine.flatten(1).to(torch.int8)
    return replace(_scales(halves, SUPER_BLOCK), fine=fine, fine_group=fine_group)


def _q8_0(blocks: Tensor) -> QuantisedMatrix:
    scale, signed = blocks.split([2, 32], 2)
    return QuantisedMatrix((signed ^ 128).flatten(1), Encoding.INT8, _scales(scale), zero=128)


def _q4_0(blocks: Tensor) -> QuantisedMatrix:
    scale, low = blocks.split([2, 16], 2)
    return QuantisedMatrix(_bit_fields(low, 4, 16), Encoding.INT4, _scales(scale), zero=8)


def _q4_1(blocks: Tensor) -> QuantisedMatrix:
    scale, offset, low = blocks.split([2, 2, 16], 2)
    codes = _bit_fields(low, 4, 16)
    return QuantisedMatrix(codes, Encoding.INT4, _scales(scale), offset=_scales(offset))


def _q5_0(blocks: Tensor) -> QuantisedMatrix:
    scale, high, low = blocks.split([2, 4, 16], 2)
    codes = _bit_fields(low, 4, 16) | (_bit_fields(high, 1, 1) << 4)
    return QuantisedMatrix(codes, Encoding.INT5, _scales(scale), zero=16)


def _q5_1(blocks: Tensor) -> QuantisedMatrix:
    scale, offset, high, low = blocks.split([2, 2, 4, 16], 2)
    codes = _bit_fields(low, 4, 16) | (_bit_fields(high, 1, 1) << 4)
    return QuantisedMatrix(codes, Encoding.INT5, _scales(scale), offset=_scales(offset))


def _k_scale_and_offset(head: Tensor) -> tuple[Scales, Scales]:
    """Read the 16 bytes that start a block of Q4_K or Q5_K.

    They hold two float16s, then eight scales and eight minimums of six bits. The first four of
    each have a byte to themselves, whose top bits complete the nibbles of the other four.
    """
    scale, minimum, scale_bytes, minimum_bytes, nibbles = head.split([2, 2, 4, 4, 4], 2)
    scales = torch.cat([scale_bytes & 63, (nibbles & 15) | (scale_bytes >> 6 << 4)], 2)
    minimums = torch.cat([minimum_bytes & 63, (nibbles >> 4) | (minimum_bytes >> 6 << 4)], 2)
    subtracted = _two_levels(minimum, minimums)
    return _two_levels(scale, scales), replace(subtracted, coarse=-subtracted.coarse)


def _q4_k(blocks: Tensor) -> QuantisedMatrix:
    head, low = blocks.split([16, 128], 2)
    scale, offset = _k_scale_and_offset(head)
    return QuantisedMatrix(_bit_fields(low, 4, 32), Encoding.INT4, scale, offset=offset)


def _q5_k(blocks: Tensor) -> QuantisedMatrix:
    head, high, low = blocks.split([16, 32, 128], 2)
    scale, offset = _k_scale_and_offset(head)
    codes = _bit_fields(low, 4, 32) | (_bit_fields(high, 1, 32) << 4)
    return QuantisedMatrix(codes, Encoding.INT5, scale, offset=offset)


def _q6_k(blocks: Tensor) -> QuantisedMatrix:
    low, high, fine, coarse = blocks.split([128, 64, 16, 2], 2)
    codes = _bit_fields(low, 4, 64) | (_bit_fields(high, 2, 32) << 4)
    scale = _two_levels(coarse, fine.view(torch.int8), fine_group=16)
    return QuantisedMatrix(codes, Encoding.INT6, scale, zero=32)


def _iq4_nl(blocks: Tensor) -> QuantisedMatrix:
    scale, low = blocks.split([2, 16], 2)
    return QuantisedMatrix(_bit_fields(low, 4, 16), Encoding.NONLINEAR4, _scales(scale))


def _iq4_xs(blocks: Tensor) -> QuantisedMatrix:
    coarse, fine_high, fine_low, low = blocks.split([2, 2, 4, 128], 2)
    fine = _bit_fields(fine_low, 4, 1) | (_bit_fields(fine_high, 2, 1) << 4)
    scale = _two_levels(coarse, fine.to(torch.int8) - 32)
    return QuantisedMatrix(_bit_fields(low, 4, 16), Encoding.NONLINEAR4, scale)


def _mxfp4(blocks: Tensor) -> QuantisedMatrix:
    exponent, low = blocks.split([1, 16], 2)
    return mxfp4_matrix(_bit_fields(low, 4, 16), exponent.flatten(1))


FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
QUANTISED_TYPES: dict[str, Callable[[Tensor], QuantisedMatrix]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}
