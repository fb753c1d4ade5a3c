"""serving/core/noise.py, on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

COLUMNS = 1024


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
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
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < WIDTH
    token = column.to(tl.int64)
    if ids is not None:
        token = tl.load(ids + column, inside, 0)
    step = tl.full([], 0x9E3779B97F4A7C15, tl.uint64)
    position = tl.load(positions + row) + 1
    key = _mix(tl.load(seeds + row).to(tl.uint64) + position.to(tl.uint64) * step)
    bits = _mix(key + token.to(tl.uint64) * step) >> 12
    uniform = (bits.to(tl.float64) + 0.5) * 2.0**-52
    noise = (-tl.log(-tl.log(uniform))).to(tl.float32)
    at = row * WIDTH + column
    tl.store(out + at, tl.load(scores + at, inside) + noise * tl.load(temperature + row), inside)


def perturb(
    scores: Tensor, seeds: Tensor, positions: Tensor, temperature: Tensor, ids: Tensor | None = None
) -> Tensor:
    """Each row of `scores`, plus its temperature times the noise for its `seed_key` and position.

    `ids` are the tokens that the columns stand for, if not their own numbers.
    """
    (rows, width), out = scores.shape, torch.empty_like(scores)
    grid = (rows, triton.cdiv(width, COLUMNS))
    perturb_kernel[grid](scores, seeds, positions, temperature, ids, out, width, COLUMNS)
    return out
