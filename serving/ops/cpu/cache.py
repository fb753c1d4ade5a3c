"""The CPU's paged KV cache, in float32 or float16."""

import math
from array import array
from collections.abc import Callable, Sequence
from ctypes import addressof
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from serving.core.batch import PAGE_SIZE, Segment
from serving.ops.base import AttentionLayer, CacheExtras, CacheLayer, RecurrentLayer, RMSNorm
from serving.ops.cpu import _kernels, native
from serving.ops.cpu.metadata import CpuAttentionMetadata
from serving.ops.cpu.native import NULL, address
from serving.ops.cpu.program import Op, Placeholder, Program, UnrecordableError
from serving.ops.memory import huge_pages
from serving.ops.paged_cache import PagedCache

# Positions in one softmax. These decide the last bits of the logits, so a float32 cache keeps the
# single softmax that gives the text of release 0.1.
FLOAT16_CHUNK = 256
FLOAT32_CHUNK = 1 << 30


class CpuCache(PagedCache[CpuAttentionMetadata]):
    def __init__(
        self,
        kernels: native.FloatKernels,
        layers: Sequence[CacheLayer],
        pages: int,
        extras: CacheExtras,
    ) -> None:
        super().__init__(layers, pages, extras, _zeros)
        first = next(iter(self.owners.values()))
        self._kernels = kernels
        self._max_positions = len(first.rotary)
        self._half = first.float16_cache
        self._chunk = FLOAT16_CHUNK if self._half else FLOAT32_CHUNK
        self._programs: dict[int, Program | None] = {}  # None: it cannot be recorded
        slot_sizes = [
            each.kv_heads * each.head_dim * self.pages_of(each) for each in self.owners.values()
        ]
        sizes = [size * PAGE_SIZE * (2 if self._half else 4) for size in slot_sizes]
        self._keys = dict(zip(self.owners, huge_pages(sum(sizes)).split(sizes), strict=True))
        self._values = dict(zip(self.owners, huge_pages(sum(sizes)).split(sizes), strict=True))
        self._attend = [
            self._recurrent_op(index, layer)
            if isinstance(layer, RecurrentLayer)
            else self._attention_op(index, layer)
            for index, layer in enumerate(layers)
        ]
        self._store = {index: replace(self._attend[index], outputs=0) for index in self.owners}
        stored: list[Any] = [op.layer for op in self._store.values()]
        self._moved = (native.Attention * len(stored))(*stored)
        self._move = native.MoveSlots(addressof(self._moved), len(sizes))

    def build_metadata(self, segments: Sequence[Segment]) -> CpuAttentionMetadata:
        for segment in segments:
            pages = segment.pages
            may_be_too_long = segment.start + segment.count > self._max_positions
            too_long = may_be_too_long and max(segment.positions()) >= self._max_positions
            if too_long or min(pages) < 0 or max(pages) >= self.pages:
                raise ValueError("a segment reaches outside the cache or the context")
        self.check_states(segments)
        return CpuAttentionMetadata(segments, self._chunk, runs=bool(self.states))

    def run(
        self,
        layers: Callable[[Tensor, CpuAttentionMetadata], Tensor],
        x: Tensor,
        metadata: CpuAttentionMetadata,
        kind: int = 0,
    ) -> Tensor:
        if kind not in self._programs:
            try:
                self._programs[kind] = Program(lambda x: layers(x, metadata), x.shape[1])
            except UnrecordableError:
                self._programs[kind] = None
        program = self._programs[kind]
        return program(x, _batch_for(x, metadata)) if program else layers(x, metadata)

    def attend(self, layer: int, qkv: Tensor, metadata: CpuAttentionMetadata) -> Tensor:
        return self._attend[layer](qkv, batch=_batch_for(qkv, metadata))

    def store(self, layer: int, qkv: Tensor, metadata: CpuAttentionMetadata) -> None:
        self._store[layer](qkv, batch=_batch_for(qkv, metadata))

    def move(self, pairs: Sequence[tuple[int, int]]) -> None:
        slots = array("i", [slot for pair in pairs for slot in pair])
        if min(slots) < 0 or max(slots) >= self.pages * PAGE_SIZE:
            raise ValueError("a slot lies outside the cache")
        layer, x = addressof(self._move), slots.buffer_info()[0]
        _kernels.run(native.MOVE_SLOTS, layer, x, NULL, NULL, len(pairs), NULL)

    def _attention_op(self, index: int, layer: AttentionLayer) -> Op:
        owner = index if layer.borrows_from is None else layer.borrows_from
        size, rotary_dim = layer.head_dim, layer.rotary.shape[1]
        stored = self.owners[owner]
        if size % 16:
            raise ValueError(f"the kernels need a head size divisible by 16, not {size}")
        assert rotary_dim <= size
        assert (stored.kv_heads, stored.head_dim, stored.window) == (
            layer.kv_heads,
            size,
            layer.window,
        )
        page_map = self.page_map_of(layer)
        attention = native.Attention(
            keys=self._keys[owner].data_ptr(),
            values=self._values[owner].data_ptr(),
            rotary=address(layer.rotary, self._max_positions, rotary_dim),
            q_norm=_address_of_norm(layer.q_norm, size),
            k_norm=_address_of_norm(layer.k_norm, size),
            v_norm=_address_of_norm(layer.v_norm, size),
            sinks=address(layer.sinks, layer.heads),
            page_map=NULL if page_map is None else page_map.data_ptr(),
            heads=layer.heads,
            kv_heads=layer.kv_heads,
            head_dim=size,
            rotary_dim=rotary_dim,
            window=layer.window,
            borrows=owner != index,
            half=self._half,
            chunk=self._chunk,
            eps=layer.eps,
            scale=layer.scale,
        )
        memory = (self._keys, self._values, page_map, layer)
        return Op(self._kernels.attention, attention, layer.inputs, layer.heads * size, memory)

    def _recurrent_op(self, index: int, layer: RecurrentLayer) -> Op:
        if layer.key_dim % 16 or layer.value_dim % 16:
            raise ValueError("the kernels need head sizes divisible by 16")
        states, records, width = self.states[index], self.records[index], len(layer.filters)
        recurrent = native.Recurrent(
            states=states.data_ptr(),
            records=records.data_ptr(),
            filters=address(layer.filters, width, layer.channels),
            rates=address(layer.rates, layer.heads),
            time_bias=address(layer.time_bias, layer.heads),
            norm=address(layer.norm.weight, layer.value_dim),
            state_stride=states.stride(0),
            heads=layer.heads,
            key_heads=layer.key_heads,
            key_dim=layer.key_dim,
            value_dim=layer.value_dim,
            width=width,
            eps=layer.norm.eps,
        )
        memory = (states, records, layer)
        return Op(self._kernels.recurrent, recurrent, layer.inputs, layer.outputs, memory)


def _zeros(shape: tuple[int, ...]) -> Tensor:
    return huge_pages(4 * math.prod(shape)).view(torch.float32).view(shape)


def _address_of_norm(norm: RMSNorm | None, size: int) -> int:
    return address(norm.weight, size) if norm else NULL


def _batch_for(x: Tensor, metadata: CpuAttentionMetadata) -> int:
    """Return the metadata's address, after checking that it describes these rows."""
    if not isinstance(x, Placeholder) and x.shape[0] != metadata.tokens:
        raise ValueError(f"expected {metadata.tokens} rows, got {x.shape[0]}")
    return metadata.address
