"""Matrices on the device, at about their size in the file, and the loading of their tiles."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from serving.ops.quant.matrix import BLOCK, LEVEL_TABLES, Encoding, Matrix, Scales

BLOCK_K = 128  # the columns of a tile


class Layout(NamedTuple):
    """What a kernel is compiled for. Only `columns` applies to a matrix that is not quantised."""

    columns: int
    low_bits: int = 0  # of a code, which are in `Buffers.weights`
    high_bits: int = 0
    is_fp8: bool = False
    is_nonlinear: bool = False
    zero: int = 0
    span: int = 0  # columns that share a coarse scale
    fine_group: int = 0
    run: int = 0  # columns of a tile that share both scales
    levels_0: int = 0  # of a nonlinear code, four in each
    levels_4: int = 0
    levels_8: int = 0
    levels_12: int = 0


class Buffers(NamedTuple):
    """A matrix's tensors, each with a row for each output."""

    weights: Tensor  # floats, or the codes' low bits in int32 words
    high: Tensor | None = None  # the rest of 5-bit and 6-bit codes, in int32 words
    scale: Tensor | None = None
    fine_scale: Tensor | None = None
    offset: Tensor | None = None
    fine_offset: Tensor | None = None


@dataclass(frozen=True)
class DeviceMatrix:
    buffers: Buffers
    layout: Layout
    inputs: int
    order: Tensor | None = None  # int32: the input that each column multiplies, or -1

    def __len__(self) -> int:
        return len(self.buffers.weights)

    @property
    def is_quantised(self) -> bool:
        return self.buffers.scale is not None

    def is_stored_like(self, other: "DeviceMatrix") -> bool:
        types, other_types = (
            [None if buffer is None else buffer.dtype for buffer in matrix.buffers]
            for matrix in (self, other)
        )
        if self.layout != other.layout or types != other_types:
            return False
        if self.order is None or other.order is None:
            return self.order is other.order
        return torch.equal(self.order, other.order)


def pack(matrix: Matrix, device: torch.device, dtype: torch.dtype) -> DeviceMatrix:
    """Copy a matrix to the device. One that is not quantised is cast to `dtype`."""
    inputs = matrix.shape[1]
    if isinstance(matrix, Tensor):
        weights = matrix.to(device, dtype, copy=True).contiguous()
        return DeviceMatrix(Buffers(weights), Layout(inputs), inputs)

    columns, bits = matrix.codes.shape[1], matrix.encoding.bits
    levels = _packed_levels(matrix.encoding)
    layout = Layout(
        columns=columns,
        low_bits=8 if bits == 8 else 4,
        high_bits=bits % 4,
        is_fp8=matrix.encoding is Encoding.FP8,
        is_nonlinear=matrix.encoding in LEVEL_TABLES,
        zero=matrix.zero,
        span=matrix.scale.span,
        fine_group=matrix.scale.fine_group,
        run=gcd(matrix.scale.group, BLOCK_K),
        levels_0=levels[0],
        levels_4=levels[1],
        levels_8=levels[2],
        levels_12=levels[3],
    )
    codes = functional.pad(matrix.codes.to(device), (0, -columns % BLOCK))
    buffers = Buffers(
        _pack_bits(codes, layout.low_bits),
        _pack_bits(codes >> 4, layout.high_bits) if layout.high_bits else None,
        *_pack_scales(matrix.scale, columns, device),
        *_pack_scales(matrix.offset, columns, device),
    )
    order = None if matrix.order is None else matrix.order.to(device, torch.int32).contiguous()
    return DeviceMatrix(buffers, layout, inputs, order)


def join(matrices: Sequence[DeviceMatrix]) -> list[DeviceMatrix]:
    """Stack neighbours that are stored alike, so that one launch multiplies by them all."""
    joined = [matrices[0]]
    for matrix in matrices[1:]:
        if matrix.is_stored_like(joined[-1]):
            joined[-1] = stack([joined[-1], matrix])
        else:
            joined.append(matrix)
    return joined


def stack(matrices: Sequence[DeviceMatrix]) -> DeviceMatrix:
    """Put matrices that are stored alike one above the other."""
    columns = zip(*(matrix.buffers for matrix in matrices), strict=True)
    stacked = (None if buffers[0] is None else torch.cat(buffers) for buffers in columns)
    return replace(matrices[0], buffers=Buffers._make(stacked))


def _pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Pack the low `bits` of each row's codes into int32 words, lowest bits first."""
    packed = codes.new_zeros((len(codes), codes.shape[1] * bits // 8))
    per_byte = 8 // bits
    for place in range(per_byte):
        packed |= (codes[:, place::per_byte] & (1 << bits) - 1) << place * bits
    return packed.view(torch.int32)


def _pack_scales(
    scales: Scales | None, columns: int, device: torch.device
) -> tuple[Tensor | None, Tensor | None]:
    def copy(values: Tensor, group: int) -> Tensor:
        return values[:, : triton.cdiv(columns, group)].to(device, copy=True).contiguous()

    if scales is None:
        return None, None
    fine = None if scales.fine is None else copy(scales.fine, scales.fine_group)
    return copy(scales.coarse, scales.span), fine


def _packed_levels(encoding: Encoding) -> list[int]:
    """Put a table's 16 levels in the bytes of four int32s."""
    table = torch.tensor(LEVEL_TABLES.get(encoding, [0] * 16), dtype=torch.int8)
    return table.view(torch.int32).tolist()


@triton.jit
def load_tile(
    buffers: tl.tuple,
    rows: tl.tensor,
    is_row: tl.tensor,
    start: tl.int32,
    LAYOUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Load `BLOCK_K` columns from `start` of the int64 `rows`, dequantised to float32 if need be.

    `rows` and `is_row` are [n, 1]. Outside the matrix, the tile has arbitrary finite values.
    """
    if buffers.scale is None:
        k = start + tl.arange(0, BLOCK_K)[None, :]
        mask = is_row & (k < LAYOUT.columns)
        tile = tl.load(buffers.weights + rows * LAYOUT.columns + k, mask, 0)
    else:
        codes = _load_bits(buffers.weights, rows, is_row, start, LAYOUT.low_bits, LAYOUT, BLOCK_K)
        if buffers.high is not None:
            high = _load_bits(buffers.high, rows, is_row, start, LAYOUT.high_bits, LAYOUT, BLOCK_K)
            codes |= high << 4
        tile = _levels(codes, LAYOUT)
        tile *= _load_scales(
            buffers.scale, buffers.fine_scale, rows, is_row, start, LAYOUT, BLOCK_K
        )
        if buffers.offset is not None:
            tile += _load_scales(
                buffers.offset, buffers.fine_offset, rows, is_row, start, LAYOUT, BLOCK_K
            )
    return tile


@triton.jit
def _load_bits(
    words: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    start: tl.int32,
    BITS: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Load a tile of what `_pack_bits` packed."""
    PER_WORD: tl.constexpr = 32 // BITS
    ROW_WORDS: tl.constexpr = (LAYOUT.columns + 31) // 32 * BITS
    word = start // PER_WORD + tl.arange(0, BLOCK_K // PER_WORD)[None, :]
    packed = tl.load(words + rows * ROW_WORDS + word, is_row & (word < ROW_WORDS), 0)
    shifts = tl.arange(0, PER_WORD)[None, None, :] * BITS
    codes = (packed[:, :, None] >> shifts) & ((1 << BITS) - 1)
    return tl.reshape(codes, [rows.shape[0], BLOCK_K])


@triton.jit
def _levels(codes: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Return what each code stands for, in float32."""
    if LAYOUT.is_fp8:
        # Ampere cannot convert FP8. Its bits make a float16 whose exponent's bias is 8 more.
        bits = ((codes & 0x80) << 8) | ((codes & 0x7F) << 7)
        levels = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    elif LAYOUT.is_nonlinear:
        lower = tl.where(codes < 4, LAYOUT.levels_0, LAYOUT.levels_4)
        upper = tl.where(codes < 12, LAYOUT.levels_8, LAYOUT.levels_12)
        four = tl.where(codes < 8, lower, upper)
        levels = (four >> (codes & 3) * 8).to(tl.int8).to(tl.float32)
    else:
        levels = (codes - LAYOUT.zero).to(tl.float32)
    return levels


@triton.jit
def _load_scales(
    coarse: tl.tensor,
    fine: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    start: tl.int32,
    LAYOUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Load the scale, or the offset, of each weight of a tile: one load for each run."""
    RUNS: tl.constexpr = BLOCK_K // LAYOUT.run
    k = start + tl.arange(0, RUNS)[None, :] * LAYOUT.run
    mask = is_row & (k < LAYOUT.columns)
    SPANS: tl.constexpr = (LAYOUT.columns + LAYOUT.span - 1) // LAYOUT.span
    values = tl.load(coarse + rows * SPANS + k // LAYOUT.span, mask, 0).to(tl.float32)
    if fine is not None:
        GROUPS: tl.constexpr = (LAYOUT.columns + LAYOUT.fine_group - 1) // LAYOUT.fine_group
        values *= tl.load(fine + rows * GROUPS + k // LAYOUT.fine_group, mask, 0).to(tl.float32)
    repeated = tl.broadcast_to(values[:, :, None], [rows.shape[0], RUNS, LAYOUT.run])
    return tl.reshape(repeated, [rows.shape[0], BLOCK_K])
