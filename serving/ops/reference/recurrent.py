"""The gated delta rule (Gated DeltaNet), one token at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from serving.core.batch import Segment
from serving.ops.base import RecurrentLayer


def run_segment(layer: RecurrentLayer, x: Tensor, segment: Segment, slot: Tensor) -> Tensor:
    """Return a segment's outputs, and leave in `slot` the state after its text."""
    states = {segment.start - 1: slot if segment.start else torch.zeros_like(slot)}
    outputs = []
    for index, row in enumerate(x, segment.start):
        parent = index - 1 if index < segment.trunk else segment.parents[index - segment.trunk]
        before = states.pop(parent) if index < segment.trunk else states[parent]
        output, states[index] = _step(layer, row, before)
        outputs.append(output)
    slot.copy_(states[segment.trunk - 1])
    return torch.stack(outputs)


def _step(layer: RecurrentLayer, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    heads, keys, values = layer.heads, layer.key_heads * layer.key_dim, layer.outputs
    channels, gate, beta, time = x.split([layer.channels, values, heads, heads])
    tail, matrices = state.split([layer.tail_size, values * layer.key_dim])
    taps = torch.cat([tail, channels]).view_as(layer.filters)
    query, key, value = functional.silu((taps * layer.filters).sum(0)).split([keys, keys, values])

    def for_each_head(vectors: Tensor) -> Tensor:
        vectors = vectors.view(layer.key_heads, 1, -1)
        vectors = vectors * (vectors.square().sum(2, keepdim=True) + 1e-6).rsqrt()
        return vectors.repeat_interleave(heads // layer.key_heads, 0)

    query, key = for_each_head(query) * layer.key_dim**-0.5, for_each_head(key)
    decay = (layer.rates * functional.softplus(time + layer.time_bias)).exp()
    matrices = matrices.view(heads, layer.key_dim, -1) * decay[:, None, None]
    update = (value.view(heads, 1, -1) - key @ matrices) * beta.sigmoid()[:, None, None]
    matrices = matrices + key.mT * update
    output = layer.norm(query @ matrices).flatten() * functional.silu(gate)
    return output, torch.cat([taps[1:].flatten(), matrices.flatten()])
