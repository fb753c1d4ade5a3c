"""The paged KV cache on a GPU, which launches the kernels of attention.py."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from serving.core.batch import PAGE_SIZE, Segment
from serving.ops.base import AttentionLayer, KeyValueCache
from serving.ops.cuda.attention import attention_kernel, merge_splits_kernel, store_kernel
from serving.ops.cuda.graphs import CudaGraphRunner
from serving.ops.cuda.metadata import SPLIT, CudaAttentionMetadata, build_host_metadata
from serving.ops.cuda.transfer import send

BLOCK_KEYS = 64  # positions read at a time
BLOCK_QUERIES = 64  # (row, head) pairs that share a block of keys
BLOCK_HEADS = 4  # whose splits one program merges


class CudaCache(KeyValueCache[CudaAttentionMetadata]):
    def __init__(
        self, device: torch.device, dtype: torch.dtype, layers: Sequence[AttentionLayer], pages: int
    ) -> None:
        self._layers = layers
        spec = layers[0]
        group_size = spec.heads // spec.kv_heads
        self._block_queries = max(BLOCK_QUERIES, next_power_of_2(group_size))
        self._tile_rows = self._block_queries // group_size
        self._padded_head_dim = max(next_power_of_2(spec.head_dim), 16)
        shape = (len(layers), 2, pages * PAGE_SIZE, spec.kv_heads, spec.head_dim)
        self._kv = torch.zeros(shape, dtype=dtype, device=device)
        self._graph_runners: dict[int, CudaGraphRunner] = {}

    def build_metadata(self, segments: Sequence[Segment]) -> CudaAttentionMetadata:
        metadata = build_host_metadata(segments, self._tile_rows)
        return replace(metadata, buffer=send(metadata.buffer, self._kv.device))

    def run(
        self,
        layers: Callable[[Tensor, CudaAttentionMetadata], Tensor],
        x: Tensor,
        metadata: CudaAttentionMetadata,
        kind: int = 0,
    ) -> Tensor:
        if kind not in self._graph_runners:
            self._graph_runners[kind] = CudaGraphRunner(layers, x)
        return self._graph_runners[kind].run(x, metadata)

    def store(self, layer: int, qkv: Tensor, metadata: CudaAttentionMetadata) -> None:
        self._store(layer, qkv, metadata)

    def attend(self, layer: int, qkv: Tensor, metadata: CudaAttentionMetadata) -> Tensor:
        spec = self._layers[layer]
        rows = len(qkv)
        splits = metadata.shape.splits
        queries = self._store(layer, qkv, metadata)
        keys, values = self._kv[layer]
        split_sums = qkv.new_empty((rows, spec.heads, splits, spec.head_dim))
        split_stats = qkv.new_empty((rows, spec.heads, splits, 2))
        attention_kernel[(metadata.shape.tiles, spec.kv_heads, splits)](
            queries,
            keys,
            values,
            split_sums,
            split_stats,
            metadata.rows,
            metadata.tiles,
            metadata.lists,
            HEADS=spec.heads,
            KV_HEADS=spec.kv_heads,
            HEAD_DIM=spec.head_dim,
            WINDOW=spec.window,
            PAGE_SIZE=PAGE_SIZE,
            SPLIT=SPLIT,
            BLOCK_KEYS=BLOCK_KEYS,
            BLOCK_QUERIES=self._block_queries,
            PADDED_DIM=self._padded_head_dim,
            num_stages=2,
        )
        out = qkv.new_empty((rows, spec.heads * spec.head_dim))
        merge_splits_kernel[(rows, cdiv(spec.heads, BLOCK_HEADS))](
            split_sums,
            split_stats,
            out,
            metadata.rows,
            splits,
            HEADS=spec.heads,
            HEAD_DIM=spec.head_dim,
            SPLIT=SPLIT,
            BLOCK_HEADS=BLOCK_HEADS,
            PADDED_DIM=self._padded_head_dim,
        )
        return out

    def move(self, pairs: Sequence[tuple[int, int]]) -> None:
        source, target = send(torch.tensor(pairs).T.contiguous(), self._kv.device)
        self._kv.index_copy_(2, target, self._kv.index_select(2, source))

    def _store(self, layer: int, qkv: Tensor, metadata: CudaAttentionMetadata) -> Tensor:
        """Store the rotated keys and the values, and return the rotated queries."""
        spec = self._layers[layer]
        queries = self._kv.new_empty((len(qkv), spec.heads, spec.head_dim))
        keys, values = self._kv[layer]
        store_kernel[(len(qkv),)](
            qkv,
            queries,
            keys,
            values,
            spec.rotary,
            spec.q_norm.weight if spec.q_norm else None,
            spec.k_norm.weight if spec.k_norm else None,
            metadata.rows,
            metadata.lists,
            EPS=spec.q_norm.eps if spec.q_norm else 0.0,
            HEADS=spec.heads,
            KV_HEADS=spec.kv_heads,
            HEAD_DIM=spec.head_dim,
            PAGE_SIZE=PAGE_SIZE,
            PADDED_HEADS=next_power_of_2(spec.heads),
            PADDED_DIM=self._padded_head_dim,
        )
        return queries
