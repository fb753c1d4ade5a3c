"""Packs a quantised matrix for the integer kernels of csrc/kernels/quantised.h, without loss.

A panel is `strips * lanes` outputs, and is read from start to end. It holds, for each span:

    coarse scales, then any coarse offsets: float16 or float32 [outputs of the panel]
    for each block of the span:
        any fine scales (two sets for 6 bits), then any fine offsets: int8 [outputs of the panel]
        for each strip, as many vectors of codes as a code has bits

A vector is [lane][4 bytes], for four consecutive inputs of each output: one of a block's eight
steps. 8-bit codes have a vector for each step. Smaller ones have a vector for each two steps' low
nibbles, and then their remaining bits, with the first step's in the lowest.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from serving.ops.quant.matrix import BLOCK, Encoding, QuantisedMatrix, Scales

CHUNK_WEIGHTS = 1 << 20  # packed at a time, which keeps the temporary copies in cache


@dataclass(frozen=True)
class PackedMatrix:
    """The fields of `PackedMatrix` in csrc/ops.h."""

    panels: Tensor  # uint8: [panel, bytes]
    outputs: int
    encoding: Encoding
    affine: bool
    span_blocks: int
    wide: bool
    fine: bool


def pack(matrix: QuantisedMatrix, lanes: int, strips: int) -> PackedMatrix:
    if matrix.encoding is Encoding.FP4:  # the kernel is given the table of levels
        matrix = replace(matrix, encoding=Encoding.NONLINEAR4)
    matrix = _with_supported_zero_point(matrix)
    coarse = [scales.coarse for scales in (matrix.scale, matrix.offset) if scales]
    wide = not all(
        each.dtype is torch.float16 or each.half().float().equal(each.float()) for each in coarse
    )
    panel = lanes * strips
    chunk = max(CHUNK_WEIGHTS // matrix.codes.shape[1] // panel, 1) * panel
    chunks = (matrix.rows(slice(start, start + chunk)) for start in range(0, len(matrix), chunk))
    return PackedMatrix(
        panels=torch.cat([_pack_panels(rows, lanes, strips, wide) for rows in chunks]),
        outputs=len(matrix),
        encoding=matrix.encoding,
        affine=matrix.offset is not None,
        span_blocks=_span_blocks(matrix),
        wide=wide,
        fine=matrix.scale.fine is not None,
    )


def _with_supported_zero_point(matrix: QuantisedMatrix) -> QuantisedMatrix:
    """Return the same weights with half the range as the zero point, or with only an offset."""
    encoding, scale, offset = matrix.encoding, matrix.scale, matrix.offset
    if offset is None and (encoding is Encoding.NONLINEAR4 or matrix.zero == 2**encoding.bits // 2):
        assert scale.group % BLOCK == 0 or encoding is Encoding.INT6
        return matrix
    assert scale.group % BLOCK == 0 and encoding is not Encoding.NONLINEAR4
    if encoding is Encoding.INT6:  # no format has these with an offset, so there is no kernel
        matrix = replace(matrix, encoding=Encoding.INT8)
    if offset and matrix.zero == 0:
        return matrix
    group, columns = scale.group, matrix.codes.shape[1]
    scales = scale.values(group, columns)
    offsets = (offset.values(group, columns) if offset else 0) - matrix.zero * scales
    return replace(matrix, scale=Scales(scales, group), zero=0, offset=Scales(offsets, group))


def _span_blocks(matrix: QuantisedMatrix) -> int:
    return -(-min(matrix.scale.span, matrix.codes.shape[1]) // BLOCK)


def _pack_panels(matrix: QuantisedMatrix, lanes: int, strips: int, wide: bool) -> Tensor:
    panel = lanes * strips
    blocks = -(-matrix.codes.shape[1] // BLOCK)
    span_blocks = _span_blocks(matrix)
    spans = -(-blocks // span_blocks)
    whole_blocks = spans * span_blocks

    def by_panel(values: Tensor, columns: int) -> Tensor:
        """Pad [outputs, columns] with zeros, and reshape it to [panel, output, column]."""
        padding = (0, columns - values.shape[1], 0, -len(values) % panel)
        return functional.pad(values, padding).unflatten(0, (-1, panel))

    span_parts, block_parts = [], []  # [panel, span, bytes] and [panel, block, bytes]
    for scales in filter(None, (matrix.scale, matrix.offset)):
        coarse = by_panel(scales.coarse.to(torch.float32 if wide else torch.float16), spans)
        span_parts.append(coarse.transpose(1, 2).contiguous().view(torch.uint8))
        if scales.fine is not None:
            sets = 2 if matrix.encoding is Encoding.INT6 else 1
            fine = scales.fine.repeat_interleave(scales.fine_group * sets // BLOCK, 1)
            fine = by_panel(fine.view(torch.uint8), whole_blocks * sets)
            block_parts.append(fine.transpose(1, 2).reshape(len(fine), whole_blocks, -1))

    # As 32-bit words, each operation handles the four codes of a lane.
    words = by_panel(matrix.codes, whole_blocks * BLOCK).contiguous().view(torch.int32)
    steps = words.view(-1, strips, lanes, whole_blocks, BLOCK // 4).permute(0, 3, 1, 4, 2)
    vectors = _pack_steps(steps.contiguous(), matrix.encoding.bits)
    block_parts.append(vectors.flatten(2).view(torch.uint8))

    block_bytes = torch.cat(block_parts, 2)
    span_parts.append(block_bytes.view(len(block_bytes), spans, -1))
    packed = torch.cat(span_parts, 2).flatten(1)
    return packed[:, : packed.shape[1] - (whole_blocks - blocks) * block_bytes.shape[2]]


def _pack_steps(steps: Tensor, bits: int) -> Tensor:
    """Pack words of four codes, [..., 8 steps, lane], into [..., `bits` vectors, lane]."""
    if bits == 8:
        return steps
    nibbles = _merge_steps(steps & 0x0F0F0F0F, 4)
    if bits == 4:
        return nibbles
    return torch.cat([nibbles, _merge_steps(steps >> 4 & 0x03030303, bits - 4)], -2)


def _merge_steps(steps: Tensor, bits: int) -> Tensor:
    """Fill each byte with this many bits from each of several consecutive steps."""
    count = 8 // bits
    merged = steps[..., 0::count, :].clone()
    for step in range(1, count):
        merged |= steps[..., step::count, :] << step * bits
    return merged
