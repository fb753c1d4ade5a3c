"""The paged KV cache on a GPU, which launches the kernels of attention.py."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from serving.core.batch import PAGE_SIZE, Segment
from serving.ops.base import AttentionLayer, CacheExtras, CacheLayer, RecurrentLayer
from serving.ops.cuda.attention import attention_kernel, merge_splits_kernel, store_kernel
from serving.ops.cuda.graphs import CONTEXT_AHEAD, MAX_ROWS, CudaGraphRunner
from serving.ops.cuda.metadata import (
    SPLIT,
    CudaAttentionMetadata,
    build_host_metadata,
    usual_shapes,
)
from serving.ops.cuda.recurrent import run_recurrent
from serving.ops.cuda.transfer import send
from serving.ops.paged_cache import PagedCache

BLOCK_KEYS = 64  # positions read at a time
BLOCK_QUERIES = 64  # (row, head) pairs that share a block of keys
BLOCK_HEADS = 4  # whose splits one program merges
BLOCK_ELEMENTS = 8192  # of keys or of queries; large heads get shorter blocks, to fit shared memory


def _padded_dim(layer: AttentionLayer) -> int:
    return max(next_power_of_2(layer.head_dim), 16)


def _block_queries(layer: AttentionLayer) -> int:
    usual = min(BLOCK_QUERIES, BLOCK_ELEMENTS // _padded_dim(layer))
    return max(usual, next_power_of_2(layer.heads // layer.kv_heads))


class CudaCache(PagedCache[CudaAttentionMetadata]):
    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        layers: Sequence[CacheLayer],
        pages: int,
        extras: CacheExtras,
    ) -> None:
        super().__init__(layers, pages, extras, partial(torch.zeros, device=device))
        self._device = device
        self._tile_rows = min(
            _block_queries(layer) // (layer.heads // layer.kv_heads)
            for layer in self.owners.values()
        )
        # Layers of one shape share a tensor, so that one launch moves their slots.
        by_shape: dict[tuple[int, int, int], list[int]] = {}
        for index, layer in self.owners.items():
            by_shape.setdefault((layer.kv_heads, layer.head_dim, layer.window), []).append(index)
        self._groups: list[tuple[AttentionLayer, Tensor]] = []
        self._kv: dict[int, Tensor] = {}
        for indices in by_shape.values():
            layer = self.owners[indices[0]]
            shape = (self.pages_of(layer) * PAGE_SIZE, layer.kv_heads, layer.head_dim)
            group = torch.zeros((len(indices), 2, *shape), dtype=dtype, device=device)
            self._groups.append((layer, group))
            self._kv.update(zip(indices, group, strict=True))
        self._graph_runners: dict[int, CudaGraphRunner] = {}

    def upload(self, tensor: Tensor) -> Tensor:
        return send(tensor, self._device)

    def build_metadata(self, segments: Sequence[Segment]) -> CudaAttentionMetadata:
        self.check_states(segments)
        metadata = build_host_metadata(segments, self._tile_rows, runs=bool(self.states))
        return replace(metadata, buffer=self.upload(metadata.buffer))

    def run(
        self,
        layers: Callable[[Tensor, CudaAttentionMetadata], Tensor],
        x: Tensor,
        metadata: CudaAttentionMetadata,
        kind: int = 0,
    ) -> Tensor:
        if kind not in self._graph_runners:
            self._graph_runners[kind] = CudaGraphRunner(x)
            context = min(CONTEXT_AHEAD, *(len(layer.rotary) for layer in self.owners.values()))
            shapes = usual_shapes(min(self.extras.graph_rows, MAX_ROWS), self._tile_rows, context)
            self._graph_runners[kind].capture_ahead(layers, shapes)
        return self._graph_runners[kind].run(layers, x, metadata)

    def store(self, layer: int, qkv: Tensor, metadata: CudaAttentionMetadata) -> None:
        self._store(layer, qkv, metadata)

    def attend(self, layer: int, qkv: Tensor, metadata: CudaAttentionMetadata) -> Tensor:
        spec = self.layers[layer]
        if isinstance(spec, RecurrentLayer):
            return run_recurrent(spec, qkv, self.states[layer], self.records[layer], metadata)
        rows = len(qkv)
        splits = metadata.shape.splits
        queries = self._store(layer, qkv, metadata)
        keys, values = self._kv[layer if spec.borrows_from is None else spec.borrows_from]
        split_sums = qkv.new_empty((rows, spec.heads, splits, spec.head_dim))
        split_stats = qkv.new_empty((rows, spec.heads, splits, 2))
        attention_kernel[(metadata.shape.tiles, spec.kv_heads, splits)](
            queries,
            keys,
            values,
            self.page_map_of(spec),
            split_sums,
            split_stats,
            metadata.rows,
            metadata.tiles,
            metadata.lists,
            HEADS=spec.heads,
            KV_HEADS=spec.kv_heads,
            HEAD_DIM=spec.head_dim,
            WINDOW=spec.window,
            SCALE=spec.scale or spec.head_dim**-0.5,
            PAGE_SIZE=PAGE_SIZE,
            SPLIT=SPLIT,
            BLOCK_KEYS=min(BLOCK_KEYS, BLOCK_ELEMENTS // _padded_dim(spec)),
            BLOCK_QUERIES=_block_queries(spec),
            PADDED_DIM=_padded_dim(spec),
            num_stages=2,
        )
        out = qkv.new_empty((rows, spec.heads * spec.head_dim))
        merge_splits_kernel[(rows, cdiv(spec.heads, BLOCK_HEADS))](
            split_sums,
            split_stats,
            spec.sinks,
            out,
            metadata.rows,
            splits,
            HEADS=spec.heads,
            HEAD_DIM=spec.head_dim,
            SPLIT=SPLIT,
            BLOCK_HEADS=BLOCK_HEADS,
            PADDED_DIM=_padded_dim(spec),
        )
        return out

    def move(self, pairs: Sequence[tuple[int, int]]) -> None:
        slots = self.upload(torch.tensor(pairs).T.contiguous())
        for layer, group in self._groups:
            source, target = self.own_slots(layer, slots)
            group.index_copy_(2, target, group.index_select(2, source))

    def _store(self, layer: int, qkv: Tensor, metadata: CudaAttentionMetadata) -> Tensor:
        """Store the rotated keys and the values, and return the rotated queries."""
        spec = self.layers[layer]
        assert isinstance(spec, AttentionLayer)
        keys, values = self._kv[layer if spec.borrows_from is None else spec.borrows_from]
        queries = keys.new_empty((len(qkv), spec.heads, spec.head_dim))
        store_kernel[(len(qkv),)](
            qkv,
            queries,
            keys,
            values,
            spec.rotary,
            spec.q_norm.weight if spec.q_norm else None,
            spec.k_norm.weight if spec.k_norm else None,
            spec.v_norm.weight if spec.v_norm else None,
            self.page_map_of(spec),
            metadata.rows,
            metadata.lists,
            EPS=spec.eps,
            HEADS=spec.heads,
            KV_HEADS=spec.kv_heads if spec.borrows_from is None else 0,
            ROTARY_DIM=spec.rotary.shape[1],
            HEAD_DIM=spec.head_dim,
            PAGE_SIZE=PAGE_SIZE,
            PADDED_HEADS=next_power_of_2(spec.heads),
            PADDED_DIM=_padded_dim(spec),
        )
        return queries
