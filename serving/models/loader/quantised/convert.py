"""Turns the codes, scales and zero points of any of these formats into a `QuantisedMatrix`."""

from dataclasses import replace

import torch
from torch import Tensor

from conf.errors import UserError
from serving.models.loader.quantised.scheme import Shape, grid
from serving.models.loader.quantised.settings import Tile
from serving.ops.quant.matrix import BLOCK, Encoding, QuantisedMatrix, Scales

INTEGER_ENCODINGS = {4: Encoding.INT4, 8: Encoding.INT8}


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """Split each row of int32 words into `count` uint8 codes, lowest bits first."""
    codes = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
    return codes[:, :count]


def integer_matrix(
    module: str, codes: Tensor, bits: int, tile: Tile, scales: Tensor, zeros: Tensor | None = None
) -> QuantisedMatrix:
    """Build `scale * (code - zero)`, from unsigned codes, and a scale and a zero for each tile.

    Without `zeros`, the zero point is the middle of the codes' range.
    """
    shape = len(codes), codes.shape[1]
    middle = 1 << (bits - 1)
    scale = _by_output(module, scales, shape, tile)
    matrix = QuantisedMatrix(codes.contiguous(), INTEGER_ENCODINGS[bits], scale, middle)
    if zeros is None or (zeros == middle).all():
        return matrix
    offsets = scales.float().flatten() * (middle - zeros.float().flatten())
    return replace(matrix, offset=_by_output(module, offsets, shape, tile))


def fp8_matrix(module: str, weight: Tensor, tile: Tile, scales: Tensor) -> QuantisedMatrix:
    """Build `scale * weight`, from float8_e4m3fn weights and a scale for each tile."""
    scale = _by_output(module, scales, (len(weight), weight.shape[1]), tile)
    return QuantisedMatrix(weight.view(torch.uint8), Encoding.FP8, scale)


def in_group_order(module: str, matrix: QuantisedMatrix, groups: Tensor | None) -> QuantisedMatrix:
    """Apply act-order: sort the columns by `groups`, which gives the group of each input."""
    if groups is None:
        return matrix
    consecutive = torch.arange(len(groups)) // matrix.scale.span
    if torch.equal(groups.long(), consecutive):
        return matrix
    sorted_groups, order = groups.long().sort(stable=True)
    if not torch.equal(sorted_groups, consecutive):
        raise UserError(f"the g_idx of {module} does not make groups of the size in config.json")
    return replace(matrix, codes=matrix.codes[:, order], order=order)


def _by_output(module: str, values: Tensor, shape: Shape, tile: Tile) -> Scales:
    """Repeat each tile's number for each of the tile's outputs."""
    values = values.float()
    if not values.isfinite().all():
        raise UserError(f"the scales of {module} are not finite: the checkpoint is corrupt")
    outputs, inputs = shape
    values = _narrowest(values).reshape(grid(shape, tile))
    values = values.repeat_interleave(min(tile[0] or outputs, outputs), 0)[:outputs]
    whole_row = inputs + -inputs % BLOCK
    return Scales(values.contiguous(), min(tile[1] or whole_row, whole_row))


def _narrowest(values: Tensor) -> Tensor:
    """Convert float32 to a 16-bit type, if one holds every value exactly."""
    for dtype in (torch.float16, torch.bfloat16):
        if torch.equal(values.to(dtype).float(), values):
            return values.to(dtype)
    return values
