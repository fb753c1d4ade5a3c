"""Batch-invariant linear layers in Triton.

Prompts get larger tiles than decoding does. Every tile takes the inputs in the same blocks, one
after another, so a row's sum has one order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from serving.ops.base import Activation, RMSNorm
from serving.ops.cuda.layers.elementwise import gated_unit
from serving.ops.cuda.layers.weights import BLOCK_K, DeviceMatrix, join, load_tile, pack
from serving.ops.quant.int8 import quantise
from serving.ops.quant.matrix import BLOCK, Encoding, Matrix, QuantisedMatrix, Scales

BLOCK_M = 64  # rows
BLOCK_N = 32  # outputs: few, so that one tile of rows still keeps a whole GPU reading weights
MAX_NORM_BLOCK = 4096
SWIGLU_BLOCK = 1024
PROMPT_ROWS = 256  # from which a product is bound by arithmetic, and not by reading its weights


class Tile(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int


DECODING_TILE = Tile(BLOCK_M, BLOCK_N, warps=4, stages=3)
# The largest that fit the shared memory of every GPU since Ampere:
PROMPT_TILE = Tile(128, 64, warps=8, stages=2)
GATED_PROMPT_TILE = Tile(128, 32, warps=8, stages=2)


@triton.jit
def norm_cast_kernel(
    x: tl.tensor,
    norm: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Apply an RMS norm to one row, if there is one, and give it the weights' type and order."""
    row = tl.program_id(0).to(tl.int64)
    squares = tl.zeros([BLOCK], tl.float32)
    if norm is not None:
        for start in range(0, SIZE, BLOCK):
            column = start + tl.arange(0, BLOCK)
            part = tl.load(x + row * SIZE + column, column < SIZE, 0.0)
            squares += part * part
    scale = tl.rsqrt(tl.sum(squares) / SIZE + EPS)
    for start in range(0, COLUMNS, BLOCK):
        column = start + tl.arange(0, BLOCK)
        source, is_input = column, column < COLUMNS
        if order is not None:
            source = tl.load(order + column, is_input, -1)
            is_input = source >= 0
        part = tl.load(x + row * SIZE + source, is_input, 0.0)
        if norm is not None:
            part *= scale * tl.load(norm + source, is_input, 0.0)
        tl.store(out + row * COLUMNS + column, part.to(out.dtype.element_ty), column < COLUMNS)


@triton.jit(do_not_specialize=["rows"])
def matmul_kernel(
    x: tl.tensor,
    buffers: tl.tuple,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    LAYOUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute one tile of `residual + x @ weights.T + bias`, gated if `GATED` is an activation."""
    m = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    weight_rows = n.to(tl.int64)[:, None]
    is_weight_row = weight_rows < OUTPUTS
    accumulator = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    up = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, LAYOUT.columns, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        inputs = tl.load(x + m * LAYOUT.columns + k, (m < rows) & (k < LAYOUT.columns), 0)
        tile = load_tile(buffers, weight_rows, is_weight_row, start, LAYOUT, BLOCK_K)
        accumulator = tl.dot(inputs, tl.trans(tile.to(inputs.dtype)), accumulator)
        if GATED:
            tile = load_tile(buffers, OUTPUTS + weight_rows, is_weight_row, start, LAYOUT, BLOCK_K)
            up = tl.dot(inputs, tl.trans(tile.to(inputs.dtype)), up)
    is_output = n[None, :] < OUTPUTS
    if bias is not None:
        accumulator += tl.load(bias + n[None, :], is_output)
        if GATED:
            up += tl.load(bias + OUTPUTS + n[None, :], is_output)
    if GATED:
        accumulator = gated_unit(accumulator, up, GATED)
    offsets = m * OUT_STRIDE + n[None, :]
    mask = (m < rows) & is_output
    if residual is not None:
        accumulator += tl.load(residual + offsets, mask)
    tl.store(out + offsets, accumulator, mask)


@triton.jit
def swiglu_kernel(
    gate_up: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute a part of one row of `residual + activation(gate) * up`."""
    row = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + 2 * row * OUTPUTS + n, n < OUTPUTS, 0.0)
    up = tl.load(gate_up + (2 * row + 1) * OUTPUTS + n, n < OUTPUTS, 0.0)
    result = gated_unit(gate, up, GATED)
    if residual is not None:
        result += tl.load(residual + row * OUTPUTS + n, n < OUTPUTS)
    tl.store(out + row * OUTPUTS + n, result, n < OUTPUTS)


@dataclass(frozen=True)
class InputCast:
    """Normalises inputs, and gives them the type and the order of a matrix's columns."""

    dtype: torch.dtype
    norm_weight: Tensor | None
    eps: float

    def __call__(self, x: Tensor, part: DeviceMatrix) -> Tensor:
        out = x.new_empty((len(x), part.layout.columns), dtype=self.dtype)
        norm_cast_kernel[(len(x),)](
            x,
            self.norm_weight,
            part.order,
            out,
            EPS=self.eps,
            SIZE=part.inputs,
            COLUMNS=part.layout.columns,
            BLOCK=min(triton.next_power_of_2(part.inputs), MAX_NORM_BLOCK),
        )
        return out


class CudaLinear:
    """Quantised weights stay packed. A layer whose parts are stored alike takes one product."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        *weights: Matrix,
        bias: Tensor | None = None,
        norm: RMSNorm | None = None,
        gated: bool = False,
        activation: Activation = Activation.SILU,
        int8: bool = False,
        exact: bool = True,
    ) -> None:
        floats = [weight for weight in weights if isinstance(weight, Tensor)]
        rounds_to_int8 = int8 and len(floats) == len(weights)
        matrices: Sequence[Matrix] = weights
        if rounds_to_int8:
            matrices = [_to_int8(weight.to(device)) for weight in floats]
        self.parts = join([pack(matrix, device, dtype) for matrix in matrices])
        self._is_lossless = not rounds_to_int8 and all(weight.dtype == dtype for weight in floats)
        self.gate = activation.value if gated else 0
        self._use_cublas = not exact and not any(part.is_quantised for part in self.parts)
        self._weight_rows = sum(map(len, self.parts))
        self.outputs = self._weight_rows // 2 if gated else self._weight_rows
        self.bias = None if bias is None else bias.to(device, torch.float32)
        norm_weight, eps = (norm.weight.to(device), norm.eps) if norm else (None, 1.0)
        self.prepare_inputs = InputCast(dtype, norm_weight, eps)

    def exact_matrix(self) -> DeviceMatrix | None:
        """Return the layer's weights, if they are one matrix and were not rounded."""
        return self.parts[0] if self._is_lossless and len(self.parts) == 1 else None

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        out = x.new_empty((len(x), self.outputs))
        if not len(x):
            return out
        if self._use_cublas:
            return self._cublas(x, residual)
        if len(self.parts) == 1:
            (part,) = self.parts
            inputs = self.prepare_inputs(x, part)
            _multiply(inputs, part, self.bias, residual, out, gate=self.gate)
        elif self.gate:
            gate_up = x.new_empty((len(x), self._weight_rows))
            self._multiply_each_part(x, None, gate_up)
            grid = len(x), triton.cdiv(self.outputs, SWIGLU_BLOCK)
            swiglu_kernel[grid](
                gate_up, residual, out, OUTPUTS=self.outputs, GATED=self.gate, BLOCK=SWIGLU_BLOCK
            )
        else:
            self._multiply_each_part(x, residual, out)
        return out

    def _multiply_each_part(self, x: Tensor, residual: Tensor | None, out: Tensor) -> None:
        inputs_by_order: dict[Tensor | None, Tensor] = {}
        start = 0
        for part in self.parts:
            if part.order not in inputs_by_order:
                inputs_by_order[part.order] = self.prepare_inputs(x, part)
            columns = slice(start, start + len(part))
            part_bias = None if self.bias is None else self.bias[columns]
            part_residual = None if residual is None else residual[:, columns]
            _multiply(inputs_by_order[part.order], part, part_bias, part_residual, out[:, columns])
            start = columns.stop

    def _cublas(self, x: Tensor, residual: Tensor | None) -> Tensor:
        (part,) = self.parts
        out = functional.linear(self.prepare_inputs(x, part), part.buffers.weights).float()
        if self.bias is not None:
            out += self.bias
        if self.gate:
            out = Activation(self.gate).gate(*out.chunk(2, 1))
        return out if residual is None else residual + out


def _multiply(
    inputs: Tensor,
    matrix: DeviceMatrix,
    bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
    gate: int = 0,
    tile: Tile | None = None,
) -> None:
    """Launch one product. `out` and `residual` may be the same columns of wider tensors."""
    rows, outputs = out.shape
    tile = tile or _choose_tile(inputs, gate)
    matmul_kernel[(triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs))](
        inputs,
        matrix.buffers,
        bias,
        residual,
        out,
        rows,
        LAYOUT=matrix.layout,
        OUTPUTS=outputs,
        OUT_STRIDE=out.stride(0),
        GATED=gate,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.outputs,
        BLOCK_K=BLOCK_K,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _choose_tile(inputs: Tensor, gate: int) -> Tile:
    if len(inputs) < PROMPT_ROWS or not tiles_agree(inputs.device, inputs.dtype):
        return DECODING_TILE
    return GATED_PROMPT_TILE if gate else PROMPT_TILE


@cache
def tiles_agree(device: torch.device, dtype: torch.dtype) -> bool:
    """Test that all tiles give the same bits on this device, which no compiler promises."""
    generator = torch.Generator().manual_seed(0)
    inputs, weights = torch.randn(2, 128, 4 * BLOCK_K, generator=generator)
    inputs, matrix = inputs.to(device, dtype), pack(weights, device, dtype)
    results = []
    for tile in (DECODING_TILE, PROMPT_TILE, GATED_PROMPT_TILE):
        results.append(torch.empty(128, 128, device=device))
        _multiply(inputs, matrix, None, None, results[-1], tile=tile)
    return all(result.equal(results[0]) for result in results)


def _to_int8(weight: Tensor) -> QuantisedMatrix:
    values, scales = quantise(weight)
    codes = values.flatten(1)[:, : weight.shape[1]].view(torch.uint8) + 128
    return QuantisedMatrix(codes, Encoding.INT8, Scales(scales[..., 0], BLOCK), zero=128)
