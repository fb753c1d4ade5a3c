"""Matrix products. The tiles never change, so a row's sum has one order in any batch."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from serving.ops.base import RMSNorm
from serving.ops.quant.int8 import BLOCK, quantise

# Narrow in the outputs, so that one tile of rows still keeps a whole GPU reading weights.
ROWS, COLUMNS, DEPTH = 64, 32, 128
NORM_COLUMNS = 4096


@triton.jit
def norm_cast_kernel(
    x: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Normalises a row if asked, and rounds it to the weights' type."""
    row = tl.program_id(0).to(tl.int64) * WIDTH
    squares = tl.zeros([COLUMNS], tl.float32)
    if norm is not None:
        for start in range(0, WIDTH, COLUMNS):
            column = start + tl.arange(0, COLUMNS)
            part = tl.load(x + row + column, column < WIDTH, 0.0)
            squares += part * part
    scale = tl.rsqrt(tl.sum(squares) / WIDTH + EPS)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        part = tl.load(x + row + column, column < WIDTH, 0.0)
        if norm is not None:
            part *= scale * tl.load(norm + column, column < WIDTH, 0.0)
        tl.store(out + row + column, part.to(out.dtype.element_ty), column < WIDTH)


@triton.jit
def _weights(
    weights: tl.tensor,
    scales: tl.tensor,
    output: tl.tensor,
    k: tl.tensor,
    inside: tl.tensor,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """[k, output]"""
    at = output[None, :].to(tl.int64) * STRIDE + k[:, None]
    tile = tl.load(weights + at, inside, 0)
    if scales is not None:
        tile = tile.to(tl.float32) * tl.load(scales + at // BLOCK, inside, 0).to(tl.float32)
    return tile


@triton.jit(do_not_specialize=["rows"])
def matmul_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    output = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    real = output[None, :] < OUTPUTS
    total, up = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        k = start + tl.arange(0, DEPTH)
        inputs = tl.load(x + row * INPUTS + k[None, :], (row < rows) & (k[None, :] < INPUTS), 0)
        inside = real & (k[:, None] < INPUTS)
        tile = _weights(weights, scales, output, k, inside, STRIDE, BLOCK)
        total = tl.dot(inputs, tile.to(inputs.dtype), total)
        if GATED:
            tile = _weights(weights, scales, OUTPUTS + output, k, inside, STRIDE, BLOCK)
            up = tl.dot(inputs, tile.to(inputs.dtype), up)
    if bias is not None:
        total += tl.load(bias + output[None, :], real)
        if GATED:
            up += tl.load(bias + OUTPUTS + output[None, :], real)
    if GATED:
        total = total * tl.sigmoid(total) * up
    at, wanted = row * OUTPUTS + output[None, :], (row < rows) & real
    if residual is not None:
        total += tl.load(residual + at, wanted)
    tl.store(out + at, total, wanted)


class CudaLinear:
    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        *weights: Tensor,
        bias: Tensor | None = None,
        norm: RMSNorm | None = None,
        gated: bool = False,
        int8: bool = False,
        exact: bool = True,
    ) -> None:
        weight = torch.cat([part.to(device) for part in weights])
        self._dtype, self._gated, self._ours = dtype, gated, exact or int8
        self._outputs, self._inputs = len(weight) // (1 + gated), weight.shape[1]
        self._weight, self._scales = weight.to(dtype), None
        if int8:
            values, scales = zip(*map(quantise, weight.split(1024)), strict=True)
            self._weight, self._scales = torch.cat(values).flatten(1), torch.cat(scales)
        self._bias = None if bias is None else bias.to(device, torch.float32)
        self._norm = (norm.weight.to(device), norm.eps) if norm else (None, 1.0)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows, inputs, outputs, (norm, eps) = len(x), self._inputs, self._outputs, self._norm
        out = x.new_empty((rows, outputs))
        if not rows:
            return out
        narrow = torch.empty_like(x, dtype=self._dtype)
        columns = min(triton.next_power_of_2(inputs), NORM_COLUMNS)
        norm_cast_kernel[(rows,)](x, norm, narrow, eps, inputs, columns)
        if not self._ours:
            return self._by_library(narrow, residual)
        tensors = (narrow, self._weight, self._scales, self._bias, residual, out)
        shape = (rows, inputs, outputs, self._weight.shape[1], self._gated)
        grid = (triton.cdiv(rows, ROWS), triton.cdiv(outputs, COLUMNS))
        matmul_kernel[grid](*tensors, *shape, ROWS, COLUMNS, DEPTH, BLOCK, num_stages=3)
        return out

    def _by_library(self, x: Tensor, residual: Tensor | None) -> Tensor:
        out = functional.linear(x, self._weight).float()
        if self._bias is not None:
            out += self._bias
        if self._gated:
            gate, up = out.chunk(2, 1)
            out = functional.silu(gate) * up
        return out if residual is None else residual + out
