"""Paged keys and values on the device."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from serving.core.batch import PAGE_SIZE, Segment
from serving.ops.base import AttentionLayer, KeyValueCache
from serving.ops.cuda.attention import attention_kernel, merge_splits_kernel, store_kernel
from serving.ops.cuda.graphs import Graphs
from serving.ops.cuda.metadata import SPLIT, CudaAttentionMetadata, build_host_metadata
from serving.ops.cuda.transfer import send

BLOCK = 64  # positions read at a time
QUERIES = 64  # (row, head) pairs that share a block
JOINED_HEADS = 4


class CudaCache(KeyValueCache[CudaAttentionMetadata]):
    def __init__(
        self, device: torch.device, dtype: torch.dtype, layers: Sequence[AttentionLayer], pages: int
    ) -> None:
        self._layers, spec = layers, layers[0]
        sharing = spec.heads // spec.kv_heads
        self._queries = max(QUERIES, next_power_of_2(sharing))
        self._tile_rows = self._queries // sharing
        self._dim = max(next_power_of_2(spec.head_dim), 16)
        shape = (pages * PAGE_SIZE, spec.kv_heads, spec.head_dim)
        self._kv = torch.zeros((len(layers), 2, *shape), dtype=dtype, device=device)
        self.graphs: dict[int, Graphs] = {}

    def build_metadata(self, segments: Sequence[Segment]) -> CudaAttentionMetadata:
        metadata = build_host_metadata(segments, self._tile_rows)
        return replace(metadata, numbers=send(metadata.numbers, self._kv.device))

    def run(
        self,
        layers: Callable[[Tensor, CudaAttentionMetadata], Tensor],
        x: Tensor,
        metadata: CudaAttentionMetadata,
        kind: int = 0,
    ) -> Tensor:
        if kind not in self.graphs:
            self.graphs[kind] = Graphs(layers, x)
        return self.graphs[kind].run(x, metadata)

    def store(self, layer: int, qkv: Tensor, metadata: CudaAttentionMetadata) -> None:
        self._store(layer, qkv, metadata)

    def attend(self, layer: int, qkv: Tensor, metadata: CudaAttentionMetadata) -> Tensor:
        spec, rows, splits = self._layers[layer], len(qkv), metadata.shape.splits
        heads, dim = spec.heads, spec.head_dim
        queries = self._store(layer, qkv, metadata)
        sums, stats = (qkv.new_empty((rows, heads, splits, n)) for n in (dim, 2))
        attention_kernel[(metadata.shape.tiles, spec.kv_heads, splits)](
            *(
                queries,
                *self._kv[layer],
                sums,
                stats,
                metadata.rows,
                metadata.tiles,
                metadata.lists,
            ),
            *(
                heads,
                spec.kv_heads,
                dim,
                spec.window,
                PAGE_SIZE,
                SPLIT,
                BLOCK,
                self._queries,
                self._dim,
            ),
            num_stages=2,
        )
        out = qkv.new_empty((rows, heads * dim))
        merge_splits_kernel[(rows, cdiv(heads, JOINED_HEADS))](
            sums, stats, out, metadata.rows, splits, heads, dim, SPLIT, JOINED_HEADS, self._dim
        )
        return out

    def move(self, pairs: Sequence[tuple[int, int]]) -> None:
        source, target = send(torch.tensor(pairs).T.contiguous(), self._kv.device)
        self._kv.index_copy_(2, target, self._kv.index_select(2, source))

    def _store(self, layer: int, qkv: Tensor, metadata: CudaAttentionMetadata) -> Tensor:
        spec = self._layers[layer]
        queries = self._kv.new_empty((len(qkv), spec.heads, spec.head_dim))
        norms = [norm.weight if norm else None for norm in (spec.q_norm, spec.k_norm)]
        store_kernel[(len(qkv),)](
            *(qkv, queries, *self._kv[layer], spec.rotary, *norms, metadata.rows, metadata.lists),
            spec.q_norm.eps if spec.q_norm else 0.0,
            *(spec.heads, spec.kv_heads, spec.head_dim, PAGE_SIZE),
            *(next_power_of_2(spec.heads), self._dim),
        )
        return queries
