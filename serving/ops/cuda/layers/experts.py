"""A mixture of experts in Triton, whose launches do not depend on the routing.

A program multiplies one tile of rows by a part of one expert, and ends at once if none of the rows
chose it. Rows are not sorted by expert, which suits decoding and wastes arithmetic on prompts.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from conf.errors import UserError
from serving.ops.base import Expert, Linear, Router
from serving.ops.cuda.layers.elementwise import gated_unit
from serving.ops.cuda.layers.linear import BLOCK_M, BLOCK_N, CudaLinear
from serving.ops.cuda.layers.weights import BLOCK_K, load_tile, stack

SUM_BLOCK = 1024


@triton.jit
def route_kernel(
    logits: tl.tensor,
    scales: tl.tensor,
    ranks: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALISE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Give each of one row's chosen experts its rank, and the others -1. `weights` is by rank."""
    row = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, PADDED)
    is_expert = expert < EXPERTS
    scores = tl.load(logits + row * EXPERTS + expert, is_expert, float("-inf"))
    probs = tl.exp(scores - tl.max(scores))
    rank = tl.full([PADDED], -1, tl.int32)
    for place in range(TOP_K):
        best = tl.argmax(tl.where(rank < 0, scores, float("-inf")), 0, tie_break_left=True)
        rank = tl.where(expert == best, place, rank)
    probs /= tl.sum(tl.where(rank >= 0, probs, 0.0) if NORMALISE else probs)
    if scales is not None:
        probs *= tl.load(scales + expert, is_expert, 0.0)
    tl.store(ranks + row * EXPERTS + expert, rank, is_expert)
    tl.store(weights + row * TOP_K + rank, probs, is_expert & (rank >= 0))


@triton.jit(do_not_specialize=["rows"])
def expert_matmul_kernel(
    x: tl.tensor,
    buffers: tl.tuple,
    bias: tl.tensor,
    ranks: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    LAYOUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BY_RANK: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute a tile of one expert's layer, into [row, rank]. With `BY_RANK`, so is the input."""
    expert = tl.program_id(2)
    m = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    rank = tl.load(ranks + m * EXPERTS + expert, m < rows, -1)
    if tl.max(rank) >= 0:
        place = m * TOP_K + rank
        n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
        gate_rows = expert.to(tl.int64) * (2 * OUTPUTS if GATED else OUTPUTS) + n
        is_output = n < OUTPUTS
        weight_rows, is_row = gate_rows[:, None], is_output[:, None]
        accumulator = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        up = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        own_inputs = x + (place if BY_RANK else m) * LAYOUT.columns
        for start in range(0, LAYOUT.columns, BLOCK_K):
            k = start + tl.arange(0, BLOCK_K)[None, :]
            inputs = tl.load(own_inputs + k, (rank >= 0) & (k < LAYOUT.columns), 0)
            tile = load_tile(buffers, weight_rows, is_row, start, LAYOUT, BLOCK_K)
            accumulator = tl.dot(inputs, tl.trans(tile.to(inputs.dtype)), accumulator)
            if GATED:
                tile = load_tile(buffers, OUTPUTS + weight_rows, is_row, start, LAYOUT, BLOCK_K)
                up = tl.dot(inputs, tl.trans(tile.to(inputs.dtype)), up)
        if bias is not None:
            accumulator += tl.load(bias + gate_rows, is_output)[None, :]
            if GATED:
                up += tl.load(bias + OUTPUTS + gate_rows, is_output)[None, :]
        if GATED:
            accumulator = gated_unit(accumulator, up, GATED)
        result = accumulator.to(out.dtype.element_ty)
        tl.store(out + place * OUTPUTS + n[None, :], result, (rank >= 0) & is_output[None, :])


@triton.jit
def sum_experts_kernel(
    results: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add up a part of one row's experts, from the likeliest on."""
    row = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    if residual is not None:
        total = tl.load(residual + row * SIZE + n, n < SIZE, 0.0)
    for rank in range(TOP_K):
        weight = tl.load(weights + row * TOP_K + rank)
        if weight != 0:  # or else no expert has written this result
            total += weight * tl.load(results + (row * TOP_K + rank) * SIZE + n, n < SIZE, 0.0)
    tl.store(out + row * SIZE + n, total, n < SIZE)


class StackedLayer:
    """The same layer of every expert, as one matrix."""

    def __init__(self, linears: Sequence[Linear]) -> None:
        layers = [layer for layer in linears if isinstance(layer, CudaLinear)]
        first = layers[0]
        parts = [part for layer in layers for part in layer.parts]
        if any(part.order is not None or not part.is_stored_like(parts[0]) for part in parts):
            raise UserError(
                "on a GPU, a layer's experts must be quantised alike, with no act-order"
            )
        self.matrix = stack(parts)
        self.outputs = first.outputs
        self.prepare_inputs = first.prepare_inputs
        self._gate = first.gate
        biases = [layer.bias for layer in layers if layer.bias is not None]
        self._bias = torch.cat(biases) if biases else None

    def __call__(self, x: Tensor, ranks: Tensor, top_k: int, dtype: torch.dtype) -> Tensor:
        rows, experts = ranks.shape
        out = x.new_empty((rows, top_k, self.outputs), dtype=dtype)
        grid = triton.cdiv(rows, BLOCK_M), triton.cdiv(self.outputs, BLOCK_N), experts
        expert_matmul_kernel[grid](
            x,
            self.matrix.buffers,
            self._bias,
            ranks,
            out,
            rows,
            LAYOUT=self.matrix.layout,
            OUTPUTS=self.outputs,
            EXPERTS=experts,
            TOP_K=top_k,
            BY_RANK=x.ndim == 3,
            GATED=self._gate,
            BLOCK_M=BLOCK_M,
            BLOCK_N=BLOCK_N,
            BLOCK_K=BLOCK_K,
            num_stages=2,
        )
        return out


class CudaExperts:
    """All the experts' first layers must have the same norm, and their second layers none."""

    def __init__(self, router: Router | None, experts: Sequence[Expert]) -> None:
        self._router = router
        self._count = len(experts)
        self._first = StackedLayer([expert.first for expert in experts])
        self._second = StackedLayer([expert.second for expert in experts])

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self._router:
            ranks, weights = self._route(self._router, x)
        else:
            x, choice = x[:, :-1].contiguous(), x[:, -1:]
            ranks = (choice == torch.arange(1, self._count + 1, device=x.device)).int() - 1
            weights = (choice > 0).float()
        top_k, size = weights.shape[1], self._second.outputs
        inputs = self._first.prepare_inputs(x, self._first.matrix)
        neurons = self._first(inputs, ranks, top_k, inputs.dtype)
        results = self._second(neurons, ranks, top_k, x.dtype)
        out = x.new_empty((len(x), size))
        sum_experts_kernel[(len(x), triton.cdiv(size, SUM_BLOCK))](
            results, weights, residual, out, SIZE=size, TOP_K=top_k, BLOCK=SUM_BLOCK
        )
        return out

    def _route(self, router: Router, x: Tensor) -> tuple[Tensor, Tensor]:
        ranks = x.new_empty((len(x), self._count), dtype=torch.int32)
        weights = x.new_empty((len(x), router.top_k))
        route_kernel[(len(x),)](
            router.logits(x),
            router.scales,
            ranks,
            weights,
            EXPERTS=self._count,
            TOP_K=router.top_k,
            NORMALISE=router.normalise,
            PADDED=triton.next_power_of_2(self._count),
        )
        return ranks, weights
