"""The torch back end's KV cache, in which each token attends on its own."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from serving.core.batch import PAGE_SIZE, Segment, slots_of
from serving.ops.base import (
    AttentionLayer,
    AttentionMetadata,
    CacheExtras,
    CacheLayer,
    RecurrentLayer,
)
from serving.ops.paged_cache import PagedCache
from serving.ops.reference.recurrent import run_segment


def rotate(x: Tensor, rotary: Tensor) -> Tensor:
    """Apply rotary embeddings. `x` is [tokens, heads, head_dim], `rotary` [tokens, cos | sin]."""
    cos, sin = rotary[:, None].chunk(2, -1)
    half = cos.shape[-1]
    a, b, unrotated = x.split([half, half, x.shape[-1] - 2 * half], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, unrotated], -1)


def split_heads(layer: AttentionLayer, qkv: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
    """Return the rotated queries and keys, and the values, each as [tokens, heads, head_dim]."""
    kv_heads = layer.kv_heads if layer.borrows_from is None else 0
    q, k, v = qkv.unflatten(1, (-1, layer.head_dim)).split([layer.heads, kv_heads, kv_heads], 1)
    norms = (layer.q_norm, layer.k_norm, layer.v_norm)
    q, k, v = (norm(x) if norm else x for norm, x in zip(norms, (q, k, v), strict=True))
    rotary = layer.rotary[positions]
    return rotate(q, rotary), rotate(k, rotary), v


@dataclass(frozen=True)
class TorchAttentionMetadata(AttentionMetadata):
    segments: Sequence[Segment]
    positions: Tensor
    slots: Tensor
    visible: list[Tensor]  # for each token, the slots that it sees, in order of position


class TorchCache(PagedCache[TorchAttentionMetadata]):
    def __init__(self, layers: Sequence[CacheLayer], pages: int, extras: CacheExtras) -> None:
        super().__init__(layers, pages, extras, torch.zeros)
        self._kv: dict[int, Tensor] = {}  # [keys | values, slot, head, dimension]
        for index, layer in self.owners.items():
            shape = (2, self.pages_of(layer) * PAGE_SIZE, layer.kv_heads, layer.head_dim)
            dtype = torch.float16 if layer.float16_cache else torch.float32
            self._kv[index] = torch.empty(shape, dtype=dtype)

    def build_metadata(self, segments: Sequence[Segment]) -> TorchAttentionMetadata:
        visible = []
        for segment in segments:
            end = segment.start + segment.count
            slots = torch.tensor(slots_of(segment.pages, range(end)))
            for index in range(segment.start, end):
                branch: list[int] = []
                while index >= segment.trunk:
                    branch.insert(0, index)
                    index = segment.parents[index - segment.trunk]
                visible.append(torch.cat([slots[segment.first : index + 1], slots[branch]]))
        positions = [position for segment in segments for position in segment.positions()]
        own_slots = torch.stack([slots[-1] for slots in visible])
        return TorchAttentionMetadata(segments, torch.tensor(positions), own_slots, visible)

    def store(self, layer: int, qkv: Tensor, metadata: TorchAttentionMetadata) -> None:
        self._store(layer, qkv, metadata)

    def attend(self, layer: int, qkv: Tensor, metadata: TorchAttentionMetadata) -> Tensor:
        spec = self.layers[layer]
        if isinstance(spec, RecurrentLayer):
            return self._recur(layer, spec, qkv, metadata.segments)
        queries = self._store(layer, qkv, metadata)
        cached = self._kv[layer if spec.borrows_from is None else spec.borrows_from]
        out = []
        for query, slots in zip(queries, metadata.visible, strict=True):
            if spec.window:
                slots = self.own_slots(spec, slots[-spec.window :])
            keys, values = cached[:, slots].float()
            scores = query.unflatten(0, (spec.kv_heads, -1)) @ keys.permute(1, 2, 0)
            scores = scores * (spec.scale or spec.head_dim**-0.5)
            if spec.sinks is not None:
                scores = torch.cat([scores, spec.sinks.view(spec.kv_heads, -1, 1)], 2)
            weights = torch.softmax(scores, -1)[..., : len(slots)]
            out.append((weights @ values.transpose(0, 1)).flatten())
        return torch.stack(out)

    def move(self, pairs: Sequence[tuple[int, int]]) -> None:
        for index, layer in self.owners.items():
            source, target = self.own_slots(layer, torch.tensor(pairs).T)
            self._kv[index][:, target] = self._kv[index][:, source]

    def _store(self, layer: int, qkv: Tensor, metadata: TorchAttentionMetadata) -> Tensor:
        """Store the rotated keys and the values, and return the rotated queries."""
        spec = self.layers[layer]
        assert isinstance(spec, AttentionLayer)
        queries, *new = split_heads(spec, qkv, metadata.positions)
        if (cached := self._kv.get(layer)) is not None:
            largest = torch.finfo(cached.dtype).max
            rounded = torch.stack(new).clamp(-largest, largest).to(cached.dtype)
            cached[:, self.own_slots(spec, metadata.slots)] = rounded
        return queries

    def _recur(
        self, index: int, layer: RecurrentLayer, x: Tensor, segments: Sequence[Segment]
    ) -> Tensor:
        outputs, trees = [], []
        for segment, rows in zip(segments, x.split([each.count for each in segments]), strict=True):
            outputs.append(run_segment(layer, rows, segment, self.states[index][segment.state]))
            trees.append(rows[segment.trunk - segment.start :])
        tree_rows = torch.cat(trees)
        self.records[index][: len(tree_rows)] = tree_rows
        return torch.cat(outputs)
