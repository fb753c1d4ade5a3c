"""The plain torch back end: the reference for the kernels, and the fall-back without them.

torch picks its summation order by shape. So that batching cannot change a result, products here
always have one shape, and each token attends on its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from serving.core.batch import PAGE_SIZE, Segment, slots_of
from serving.ops.base import (
    AttentionLayer,
    AttentionMetadata,
    Backend,
    KeyValueCache,
    LinearMaker,
    RMSNorm,
)
from serving.ops.quant.int8 import round_trip
from serving.ops.quant.matrix import Matrix

TILE_ROWS = 8


def rotate(x: Tensor, rotary: Tensor) -> Tensor:
    """Apply rotary embeddings. `x` is [tokens, heads, head_dim], `rotary` [tokens, cos | sin]."""
    cos, sin = rotary[:, None].chunk(2, -1)
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def split_heads(layer: AttentionLayer, qkv: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
    """Return the rotated queries and keys, and the values, each as [tokens, heads, head_dim]."""
    sizes = [layer.heads, layer.kv_heads, layer.kv_heads]
    q, k, v = qkv.unflatten(1, (-1, layer.head_dim)).split(sizes, 1)
    if layer.q_norm and layer.k_norm:
        q, k = layer.q_norm(q), layer.k_norm(k)
    rotary = layer.rotary[positions]
    return rotate(q, rotary), rotate(k, rotary), v


class TorchLinear:
    def __init__(
        self,
        *weights: Matrix,
        bias: Tensor | None = None,
        norm: RMSNorm | None = None,
        gated: bool = False,
        int8: bool = False,
    ) -> None:
        weight = torch.cat([matrix.float() for matrix in weights])
        if int8 and all(isinstance(matrix, Tensor) for matrix in weights):
            weight = round_trip(weight)
        self._weight = weight
        self._bias = None if bias is None else bias.float()
        self._norm = norm
        self._gated = gated

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        tiles = functional.pad(x, (0, 0, 0, -len(x) % TILE_ROWS)).split(TILE_ROWS)
        out = torch.cat([self._multiply(tile) for tile in tiles])[: len(x)]
        return out if residual is None else residual + out

    def _multiply(self, x: Tensor) -> Tensor:
        out = functional.linear(self._norm(x) if self._norm else x, self._weight, self._bias)
        if not self._gated:
            return out
        # Row by row, as the vector and scalar forms of silu round differently.
        return torch.stack([functional.silu(gate) * up for gate, up in out.unflatten(1, (2, -1))])


@dataclass(frozen=True)
class TorchAttentionMetadata(AttentionMetadata):
    positions: Tensor
    slots: Tensor
    visible: list[Tensor]  # for each token, the slots that it sees, in order of position


class TorchCache(KeyValueCache[TorchAttentionMetadata]):
    def __init__(self, layers: Sequence[AttentionLayer], pages: int) -> None:
        self._layers = layers
        shape = (len(layers), pages * PAGE_SIZE, layers[0].kv_heads, layers[0].head_dim)
        dtype = torch.float16 if layers[0].float16_cache else torch.float32
        self._keys, self._values = torch.empty(shape, dtype=dtype), torch.empty(shape, dtype=dtype)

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
        return TorchAttentionMetadata(torch.tensor(positions), own_slots, visible)

    def store(self, layer: int, qkv: Tensor, metadata: TorchAttentionMetadata) -> None:
        self._store(layer, qkv, metadata)

    def attend(self, layer: int, qkv: Tensor, metadata: TorchAttentionMetadata) -> Tensor:
        spec = self._layers[layer]
        queries = self._store(layer, qkv, metadata)
        out = []
        for query, slots in zip(queries, metadata.visible, strict=True):
            if spec.window:
                slots = slots[-spec.window :]
            keys, values = self._keys[layer, slots].float(), self._values[layer, slots].float()
            scores = query.unflatten(0, (spec.kv_heads, -1)) @ keys.permute(1, 2, 0)
            weights = torch.softmax(scores * spec.head_dim**-0.5, -1)
            out.append((weights @ values.transpose(0, 1)).flatten())
        return torch.stack(out)

    def move(self, pairs: Sequence[tuple[int, int]]) -> None:
        source, target = torch.tensor(pairs).T
        for tensor in (self._keys, self._values):
            tensor[:, target] = tensor[:, source]

    def _store(self, layer: int, qkv: Tensor, metadata: TorchAttentionMetadata) -> Tensor:
        """Store the rotated keys and the values, and return the rotated queries."""
        queries, keys, values = split_heads(self._layers[layer], qkv, metadata.positions)
        for cached, new in ((self._keys, keys), (self._values, values)):
            largest = torch.finfo(cached.dtype).max
            cached[layer, metadata.slots] = new.clamp(-largest, largest).to(cached.dtype)
        return queries


class TorchBackend(Backend):
    name = "torch"

    def linears(self, *, int8: bool = False) -> LinearMaker:
        return partial(TorchLinear, int8=int8)

    def cache(self, layers: Sequence[AttentionLayer], pages: int) -> TorchCache:
        return TorchCache(layers, pages)
