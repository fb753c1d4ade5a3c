"""EAGLE-3's training-time test: drafts a chain from every position at once, as serving would."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from serving.models.draft.eagle3 import Eagle3Head
from serving.models.draft.mtp import MtpHead
from serving.models.target_head import TargetHead
from serving.ops.reference.cache import split_heads
from training.data.example import Example
from training.recipes.autograd_backend import AutogradLinear, attend


class ShiftedPositions(NamedTuple):
    indices: Tensor  # into the examples' positions, end to end
    valid: Tensor  # False past the end of an example, where `indices` repeats its last position


def shift_positions(examples: Sequence[Example], depth: int) -> ShiftedPositions:
    """Find, for each position of the examples, the one that is `depth` further on."""
    sizes = torch.tensor([example.size for example in examples])
    last = (sizes.cumsum(0) - 1).repeat_interleave(sizes)
    shifted = torch.arange(len(last)) + depth
    return ShiftedPositions(shifted.minimum(last), shifted <= last)


def unroll(
    tensors: Mapping[str, Tensor],
    target_head: TargetHead,
    examples: Sequence[Example],
    depths: int,
    aux_scale: Tensor | None = None,
    head: Eagle3Head | MtpHead | None = None,
) -> Iterator[Tensor]:
    """Yield the head's logits at each draft depth, for every position of the examples.

    At depth j, a position reads its own state from depth j - 1 and the traced token j further on.
    It attends to the traced text up to itself, and to its own earlier depths. `head` is the
    network on these tensors, unless it is EAGLE-3.
    """
    spec = target_head.spec
    head = head or Eagle3Head(tensors, spec, AutogradLinear)
    firsts = [example.first for example in examples]
    sizes = [example.size for example in examples]
    lengths = [example.first + example.size for example in examples]
    layer = head.attention_layer(max(lengths) + depths)

    # Prefill: the keys and values of each example's whole text.
    positions = torch.cat([torch.arange(length) for length in lengths])
    tokens = torch.cat([example.tokens[1:-1] for example in examples])
    embedding = target_head.embedding if head.embedding is None else head.embedding
    embeddings = embedding[tokens].float()
    aux_states = torch.cat([head.inputs(example.features[:-1]) for example in examples])
    aux_states = aux_states.float() if aux_scale is None else aux_states * aux_scale
    qkv, states = head.qkv(embeddings, head.fuse(aux_states))
    queries, new_keys, new_values = split_heads(layer, qkv, positions)
    keys = list(new_keys.split(lengths))
    values = list(new_values.split(lengths))

    # Chains start only at the positions that are trained on.
    drafting = positions >= torch.tensor(firsts).repeat_interleave(torch.tensor(lengths))
    queries = queries[drafting]
    states = states[drafting]
    embeddings = embeddings[drafting]
    positions = positions[drafting]
    topic_adapters = None
    if head.router:
        by_example = torch.tensor([example.topic_adapter for example in examples])
        topic_adapters = by_example.repeat_interleave(torch.tensor(sizes))

    for depth in range(depths):
        if depth:
            qkv, states = head.qkv(embeddings[shift_positions(examples, depth).indices], states)
            queries, new_keys, new_values = split_heads(layer, qkv, positions + depth)
            keys = _extend_each(keys, new_keys.split(sizes))
            values = _extend_each(values, new_values.split(sizes))
        attended = torch.cat(list(map(_attend, queries.split(sizes), keys, values, firsts)))
        states = head.after_attention(states, attended, topic_adapters)
        yield head.logits(states)


def _extend_each(old: Sequence[Tensor], new: Sequence[Tensor]) -> list[Tensor]:
    return [torch.cat(pair) for pair in zip(old, new, strict=True)]


def _attend(queries: Tensor, keys: Tensor, values: Tensor, first: int) -> Tensor:
    """Attend within one example.

    `keys` holds the traced text's keys, and then one key a query for each depth from 1 on.
    """
    count = len(queries)
    causal = torch.ones(count, first + count).tril(first)
    own_chain = torch.eye(count).repeat(1, (len(keys) - first) // count - 1)
    return attend(queries, keys, values, torch.cat([causal, own_chain], 1))
