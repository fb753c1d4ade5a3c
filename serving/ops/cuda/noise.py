"""Computes the keyed Gumbel noise of serving/core/noise.py on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """Apply SplitMix64's finaliser."""
    x = (x ^ (x >> 30)) * tl.full([], 0xBF58476D1CE4E5B9, tl.uint64)
    x = (x ^ (x >> 27)) * tl.full([], 0x94D049BB133111EB, tl.uint64)
    return x ^ (x >> 31)


@triton.jit
def perturb_kernel(
    scores: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    temperature: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = column < COLUMNS
    token = column.to(tl.int64)
    if ids is not None:
        token = tl.load(ids + column, mask, 0)
    step = tl.full([], 0x9E3779B97F4A7C15, tl.uint64)
    position = tl.load(positions + row) + 1
    key = _mix(tl.load(seeds + row).to(tl.uint64) + position.to(tl.uint64) * step)
    bits = _mix(key + token.to(tl.uint64) * step) >> 12
    uniform = (bits.to(tl.float64) + 0.5) * 2.0**-52
    noise = (-tl.log(-tl.log(uniform))).to(tl.float32)
    offsets = row * COLUMNS + column
    score = tl.load(scores + offsets, mask)
    tl.store(out + offsets, score + noise * tl.load(temperature + row), mask)


def perturb(
    scores: Tensor, seeds: Tensor, positions: Tensor, temperature: Tensor, ids: Tensor | None = None
) -> Tensor:
    """Add to each row of `scores` its temperature times the noise of its seed and position.

    `seeds` come from `seed_key`. `ids` gives each column's token, where the two differ.
    """
    rows, columns = scores.shape
    out = torch.empty_like(scores)
    grid = (rows, triton.cdiv(columns, BLOCK))
    perturb_kernel[grid](scores, seeds, positions, temperature, ids, out, columns, BLOCK)
    return out
