"""Batch-invariant linear layers in Triton: the tiles are fixed, so a row's sum has one order."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from serving.ops.base import RMSNorm
from serving.ops.quant.int8 import quantise
from serving.ops.quant.matrix import BLOCK

BLOCK_M = 64  # rows
BLOCK_N = 32  # outputs: few, so that one tile of rows still keeps a whole GPU reading weights
BLOCK_K = 128  # inputs
MAX_NORM_BLOCK = 4096


@triton.jit
def norm_cast_kernel(
    x: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Apply an RMS norm to one row, if there is one, and cast the row to the weights' type."""
    row_start = tl.program_id(0).to(tl.int64) * SIZE
    squares = tl.zeros([BLOCK], tl.float32)
    if norm is not None:
        for start in range(0, SIZE, BLOCK):
            column = start + tl.arange(0, BLOCK)
            part = tl.load(x + row_start + column, column < SIZE, 0.0)
            squares += part * part
    scale = tl.rsqrt(tl.sum(squares) / SIZE + EPS)
    for start in range(0, SIZE, BLOCK):
        column = start + tl.arange(0, BLOCK)
        part = tl.load(x + row_start + column, column < SIZE, 0.0)
        if norm is not None:
            part *= scale * tl.load(norm + column, column < SIZE, 0.0)
        tl.store(out + row_start + column, part.to(out.dtype.element_ty), column < SIZE)


@triton.jit
def _load_weights(
    weights: tl.tensor,
    scales: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    mask: tl.tensor,
    STRIDE: tl.constexpr,
    QUANT_BLOCK: tl.constexpr,
) -> tl.tensor:
    """Load a [k, n] tile of weights, and dequantise it if there are scales."""
    offsets = n[None, :].to(tl.int64) * STRIDE + k[:, None]
    tile = tl.load(weights + offsets, mask, 0)
    if scales is not None:
        scale = tl.load(scales + offsets // QUANT_BLOCK, mask, 0)
        tile = tile.to(tl.float32) * scale.to(tl.float32)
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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    QUANT_BLOCK: tl.constexpr,
) -> None:
    """Compute one tile of `residual + x @ weights.T + bias`, with SwiGLU fused in if `GATED`."""
    m = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    is_output = n[None, :] < OUTPUTS
    accumulator = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    up = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, INPUTS, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        inputs = tl.load(x + m * INPUTS + k[None, :], (m < rows) & (k[None, :] < INPUTS), 0)
        weight_mask = is_output & (k[:, None] < INPUTS)
        tile = _load_weights(weights, scales, n, k, weight_mask, STRIDE, QUANT_BLOCK)
        accumulator = tl.dot(inputs, tile.to(inputs.dtype), accumulator)
        if GATED:
            tile = _load_weights(weights, scales, OUTPUTS + n, k, weight_mask, STRIDE, QUANT_BLOCK)
            up = tl.dot(inputs, tile.to(inputs.dtype), up)
    if bias is not None:
        accumulator += tl.load(bias + n[None, :], is_output)
        if GATED:
            up += tl.load(bias + OUTPUTS + n[None, :], is_output)
    if GATED:
        accumulator = accumulator * tl.sigmoid(accumulator) * up
    offsets = m * OUTPUTS + n[None, :]
    mask = (m < rows) & is_output
    if residual is not None:
        accumulator += tl.load(residual + offsets, mask)
    tl.store(out + offsets, accumulator, mask)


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
        self._dtype = dtype
        self._gated = gated
        self._use_cublas = not exact and not int8
        self._outputs = len(weight) // 2 if gated else len(weight)
        self._inputs = weight.shape[1]
        self._scales: Tensor | None = None
        if int8:
            values, self._scales = quantise(weight)
            self._weight = values.flatten(1)
        else:
            self._weight = weight.to(dtype)
        self._bias = None if bias is None else bias.to(device, torch.float32)
        self._norm_weight = norm.weight.to(device) if norm else None
        self._eps = norm.eps if norm else 1.0

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = len(x)
        out = x.new_empty((rows, self._outputs))
        if not rows:
            return out
        x = self._normalise_and_cast(x)
        if self._use_cublas:
            return self._cublas(x, residual)
        matmul_kernel[(triton.cdiv(rows, BLOCK_M), triton.cdiv(self._outputs, BLOCK_N))](
            x,
            self._weight,
            self._scales,
            self._bias,
            residual,
            out,
            rows,
            INPUTS=self._inputs,
            OUTPUTS=self._outputs,
            STRIDE=self._weight.shape[1],
            GATED=self._gated,
            BLOCK_M=BLOCK_M,
            BLOCK_N=BLOCK_N,
            BLOCK_K=BLOCK_K,
            QUANT_BLOCK=BLOCK,
            num_stages=3,
        )
        return out

    def _normalise_and_cast(self, x: Tensor) -> Tensor:
        out = torch.empty_like(x, dtype=self._dtype)
        block = min(triton.next_power_of_2(self._inputs), MAX_NORM_BLOCK)
        norm_cast_kernel[(len(x),)](
            x, self._norm_weight, out, EPS=self._eps, SIZE=self._inputs, BLOCK=block
        )
        return out

    def _cublas(self, x: Tensor, residual: Tensor | None) -> Tensor:
        out = functional.linear(x, self._weight).float()
        if self._bias is not None:
            out += self._bias
        if self._gated:
            gate, up = out.chunk(2, 1)
            out = functional.silu(gate) * up
        return out if residual is None else residual + out
