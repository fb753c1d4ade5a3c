"""Runs the head several drafts deep from every position at once, as it would run when serving."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from serving.models.draft.eagle3 import Eagle3Head
from serving.models.target_head import TargetHead
from serving.ops.base import AttentionLayer
from serving.ops.reference import split_heads
from training.data.replay_buffer import Example
from training.recipes.autograd_backend import PlainLinear, attend


def _attend(queries: Tensor, keys: Tensor, values: Tensor, first: int) -> Tensor:
    """For one example. `keys` are the true rows', then each earlier depth's, one for each query."""
    count = len(queries)
    true = torch.ones(count, first + count).tril(first)
    own = torch.eye(count).repeat(1, (len(keys) - first) // count - 1)
    return attend(queries, keys, values, torch.cat([true, own], 1))


def ahead(examples: Sequence[Example], depth: int) -> tuple[Tensor, Tensor]:
    """For each position of the examples, the one `depth` later, and whether that exists."""
    ends = torch.tensor([example.size for example in examples])
    last = (ends.cumsum(0) - 1).repeat_interleave(ends)
    later = torch.arange(len(last)) + depth
    return later.minimum(last), later <= last


def unroll(
    tensors: Mapping[str, Tensor], target_head: TargetHead, examples: Sequence[Example], depths: int
) -> Iterator[Tensor]:
    """Logits at each depth, for every position of the examples.

    At depth j a position reads its own state from depth j - 1 and the true token j further on. It
    attends to the true rows up to itself, and to its own earlier depths.
    """
    spec = target_head.spec
    head = Eagle3Head(tensors, spec, PlainLinear)
    firsts, sizes = [e.first for e in examples], [e.size for e in examples]
    lengths = [example.first + example.size for example in examples]
    rotary = spec.rotary(max(lengths) + depths)
    layer = AttentionLayer(spec.heads, spec.kv_heads, spec.head_dim, rotary)
    positions = torch.cat([torch.arange(length) for length in lengths])
    asked = positions >= torch.tensor(firsts).repeat_interleave(torch.tensor(lengths))
    embeddings = target_head.embedding[torch.cat([e.tokens[1:-1] for e in examples])].float()
    taps = torch.cat([spec.aux_hidden_states(example.features[:-1]) for example in examples])
    adapters = torch.tensor([e.adapter for e in examples]).repeat_interleave(torch.tensor(sizes))

    states = head.fuse(taps.float())
    queries, *true = split_heads(layer, head.qkv(embeddings, states), positions)
    keys, values = (part.split(lengths) for part in true)
    queries, states, embeddings, positions = (
        rows[asked] for rows in (queries, states, embeddings, positions)
    )
    for depth in range(depths):
        if depth:
            qkv = head.qkv(embeddings[ahead(examples, depth)[0]], states)
            queries, *drafted = split_heads(layer, qkv, positions + depth)
            keys, values = (
                tuple(map(torch.cat, zip(old, new.split(sizes), strict=True)))
                for old, new in zip((keys, values), drafted, strict=True)
            )
        attended = torch.cat(list(map(_attend, queries.split(sizes), keys, values, firsts)))
        states = head.after_attention(states, attended, adapters if head.router else None)
        yield head.logits(states)
