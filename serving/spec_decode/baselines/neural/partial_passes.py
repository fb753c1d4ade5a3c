"""Passes of the target that leave some of it out. Call them on every rank.

Sublayer 2i is layer i's attention, and 2i + 1 its MLP.
"""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor

from serving.core.batch import ForwardBatch, Segment
from serving.models.causal_lm import CausalLM
from serving.ops.base import KeyValueCache


def _layer(
    target: CausalLM,
    i: int,
    cache: KeyValueCache,
    x: Tensor,
    metadata: Any,
    skipped: Container[int] = (),
) -> Tensor:
    x = x if 2 * i in skipped else target.layers[i].attention(x, cache, metadata, x)
    return x if 2 * i + 1 in skipped else target.layers[i].mlp(x)


def skipping(
    target: CausalLM,
    cache: KeyValueCache,
    tokens: Sequence[int],
    segments: Sequence[Segment],
    skipped: Container[int],
) -> tuple[Tensor, Tensor]:
    """Every row's logits and last state."""
    x, metadata = (
        target.input_states(ForwardBatch(tokens, segments, ())),
        cache.build_metadata(segments),
    )
    for i in range(target.spec.num_layers):
        x = _layer(target, i, cache, x, metadata, skipped)
    return target.lm_head(x), x


def every_exit(
    target: CausalLM, cache: KeyValueCache, tokens: Sequence[int], segment: Segment
) -> Tensor:
    """[layer, row]: the likeliest token, were the model to end after that layer."""
    x, metadata, found = (
        target.input_states(ForwardBatch(tokens, [segment], ())),
        cache.build_metadata([segment]),
        [],
    )
    for i in range(target.spec.num_layers):
        x = _layer(target, i, cache, x, metadata)
        found.append(target.lm_head(x).argmax(1))
    return torch.stack(found)


def least_missed(
    target: CausalLM, cache: KeyValueCache, token: int, pages: Sequence[int], at: int, count: int
) -> list[int]:
    """CLaSp's dynamic programme: `count` layers to skip, for a token that follows `at` others.

    Row j is the state nearest to the exact one, which is row 0, with j layers skipped so far.
    """
    segment = Segment(pages, at, count + 1, at, [at - 1] * (count + 1))
    metadata = cache.build_metadata([segment])
    x, chosen = (
        target.input_states(ForwardBatch([token] * (count + 1), [segment], ())),
        [list[int]() for _ in range(count + 1)],
    )
    for i in range(target.spec.num_layers):
        run = _layer(target, i, cache, x, metadata)
        if_run, if_skipped = (torch.cosine_similarity(rows, run[:1]).tolist() for rows in (run, x))
        for j in range(min(i + 1, count), 0, -1):
            if j == i + 1 or if_skipped[j - 1] > if_run[j]:
                run[j], chosen[j] = x[j - 1], [*chosen[j - 1], i]
        x = run
    return chosen[count]
