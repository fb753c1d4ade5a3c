"""Passes of the target that leave some of it out. Call them on every rank.

Sublayer 2i is layer i's attention, and 2i + 1 its MLP.
"""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor

from serving.models.causal_lm import CausalLM
from serving.ops.base import KeyValueCache, Segment


def _layer(
    target: CausalLM,
    i: int,
    cache: KeyValueCache,
    x: Tensor,
    metadata: Any,
    skipped: Container[int] = (),
) -> Tensor:
    x = x if 2 * i in skipped else target.attention(i, cache, x, metadata, x)
    return x if 2 * i + 1 in skipped else target.mlp(i, x)


def skipping(
    target: CausalLM,
    cache: KeyValueCache,
    tokens: Sequence[int],
    segments: Sequence[Segment],
    skipped: Container[int],
) -> tuple[Tensor, Tensor]:
    """Every row's logits and last state."""
    x, metadata = target.inputs(tokens), cache.build_metadata(segments)
    for i in range(target.spec.num_layers):
        x = _layer(target, i, cache, x, metadata, skipped)
    return target.read(x), x


def every_exit(
    target: CausalLM, cache: KeyValueCache, tokens: Sequence[int], segment: Segment
) -> Tensor:
    """[layer, row]: the likeliest token, were the model to end after that layer."""
    x, metadata, found = target.inputs(tokens), cache.build_metadata([segment]), []
    for i in range(target.spec.num_layers):
        x = _layer(target, i, cache, x, metadata)
        found.append(target.read(x).argmax(1))
    return torch.stack(found)


def least_missed(
    target: CausalLM, cache: KeyValueCache, token: int, pages: Sequence[int], at: int, count: int
) -> list[int]:
    """CLaSp's dynamic programme: `count` layers to skip, for a token that follows `at` others.

    Row j is the state nearest to the exact one, which is row 0, with j layers skipped so far.
    """
    metadata = cache.build_metadata([Segment(pages, at, count + 1, at, [at - 1] * (count + 1))])
    x, chosen = target.inputs([token] * (count + 1)), [list[int]() for _ in range(count + 1)]
    for i in range(target.spec.num_layers):
        run = _layer(target, i, cache, x, metadata)
        if_run, if_skipped = (torch.cosine_similarity(rows, run[:1]).tolist() for rows in (run, x))
        for j in range(min(i + 1, count), 0, -1):
            if j == i + 1 or if_skipped[j - 1] > if_run[j]:
                run[j], chosen[j] = x[j - 1], [*chosen[j - 1], i]
        x = run
    return chosen[count]
