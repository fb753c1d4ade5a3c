"""Passes of the target that leave some of it out. Call them on every rank.

Sublayer 2i is layer i's attention, and 2i + 1 its MLP.
"""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor

from serving.models.llama import Target
from serving.ops.base import KeyValueCache, Segment


def _layer(
    target: Target, i: int, cache: KeyValueCache, x: Tensor, plan: Any, skipped: Container[int] = ()
) -> Tensor:
    x = x if 2 * i in skipped else target.attention(i, cache, x, plan, x)
    return x if 2 * i + 1 in skipped else target.mlp(i, x)


def skipping(
    target: Target,
    cache: KeyValueCache,
    tokens: Sequence[int],
    segments: Sequence[Segment],
    skipped: Container[int],
) -> tuple[Tensor, Tensor]:
    """Every row's logits and last state."""
    x, plan = target.inputs(tokens), cache.plan(segments)
    for i in range(target.spec.layers):
        x = _layer(target, i, cache, x, plan, skipped)
    return target.read(x), x


def every_exit(
    target: Target, cache: KeyValueCache, tokens: Sequence[int], segment: Segment
) -> Tensor:
    """[layer, row]: the likeliest token, were the model to end after that layer."""
    x, plan, found = target.inputs(tokens), cache.plan([segment]), []
    for i in range(target.spec.layers):
        x = _layer(target, i, cache, x, plan)
        found.append(target.read(x).argmax(1))
    return torch.stack(found)


def least_missed(
    target: Target, cache: KeyValueCache, token: int, pages: Sequence[int], at: int, count: int
) -> list[int]:
    """CLaSp's dynamic programme: `count` layers to skip, for a token that follows `at` others.

    Row j is the state nearest to the exact one, which is row 0, with j layers skipped so far.
    """
    plan = cache.plan([Segment(pages, at, count + 1, at, [at - 1] * (count + 1))])
    x, chosen = target.inputs([token] * (count + 1)), [list[int]() for _ in range(count + 1)]
    for i in range(target.spec.layers):
        run = _layer(target, i, cache, x, plan)
        if_run, if_skipped = (torch.cosine_similarity(rows, run[:1]).tolist() for rows in (run, x))
        for j in range(min(i + 1, count), 0, -1):
            if j == i + 1 or if_skipped[j - 1] > if_run[j]:
                run[j], chosen[j] = x[j - 1], [*chosen[j - 1], i]
        x = run
    return chosen[count]
