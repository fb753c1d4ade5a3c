"""The CPU's paged KV cache, in float32 or float16."""

from array import array
from collections.abc import Callable, Sequence
from ctypes import addressof
from dataclasses import replace

from torch import Tensor

from serving.core.batch import PAGE_SIZE, Segment
from serving.ops.base import AttentionLayer, KeyValueCache
from serving.ops.cpu import _kernels, native
from serving.ops.cpu.metadata import CpuAttentionMetadata
from serving.ops.cpu.native import NULL, address
from serving.ops.cpu.program import Op, Placeholder, Program, UnrecordableError
from serving.ops.memory import huge_pages

# Positions in one softmax. These decide the last bits of the logits, so a float32 cache keeps the
# single softmax that gives the text of release 0.1.
FLOAT16_CHUNK = 256
FLOAT32_CHUNK = 1 << 30


class CpuCache(KeyValueCache[CpuAttentionMetadata]):
    def __init__(self, kernel: int, layers: Sequence[AttentionLayer], pages: int) -> None:
        spec = layers[0]
        if spec.head_dim % 16:
            raise ValueError(f"the kernels need a head size divisible by 16, not {spec.head_dim}")
        self._pages = pages
        self._max_positions = len(spec.rotary)
        self._chunk = FLOAT16_CHUNK if spec.float16_cache else FLOAT32_CHUNK
        self._programs: dict[int, Program | None] = {}  # None: it cannot be recorded
        element_bytes = 2 if spec.float16_cache else 4
        layer_bytes = pages * PAGE_SIZE * spec.kv_heads * spec.head_dim * element_bytes
        keys = huge_pages(len(layers) * layer_bytes).view(len(layers), layer_bytes)
        values = huge_pages(len(layers) * layer_bytes).view(len(layers), layer_bytes)
        self._move = native.MoveSlots(
            keys=keys.data_ptr(),
            values=values.data_ptr(),
            layers=len(layers),
            pages=pages,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            element_bytes=element_bytes,
        )
        self._attend = []
        for layer, own_keys, own_values in zip(layers, keys, values, strict=True):
            attention = native.Attention(
                keys=own_keys.data_ptr(),
                values=own_values.data_ptr(),
                rotary=address(layer.rotary, self._max_positions, spec.head_dim),
                q_norm=address(layer.q_norm.weight, spec.head_dim) if layer.q_norm else NULL,
                k_norm=address(layer.k_norm.weight, spec.head_dim) if layer.k_norm else NULL,
                heads=spec.heads,
                kv_heads=spec.kv_heads,
                head_dim=spec.head_dim,
                window=layer.window,
                half=spec.float16_cache,
                chunk=self._chunk,
                eps=layer.q_norm.eps if layer.q_norm else 0,
            )
            inputs = (spec.heads + 2 * spec.kv_heads) * spec.head_dim
            memory = (keys, values, layer)
            self._attend.append(Op(kernel, attention, inputs, spec.heads * spec.head_dim, memory))
        self._store = [replace(op, outputs=0) for op in self._attend]

    def build_metadata(self, segments: Sequence[Segment]) -> CpuAttentionMetadata:
        for segment in segments:
            pages = segment.pages
            may_be_too_long = segment.start + segment.count > self._max_positions
            too_long = may_be_too_long and max(segment.positions()) >= self._max_positions
            if too_long or min(pages) < 0 or max(pages) >= self._pages:
                raise ValueError("a segment reaches outside the cache or the context")
        return CpuAttentionMetadata(segments, self._chunk)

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
        if min(slots) < 0 or max(slots) >= self._pages * PAGE_SIZE:
            raise ValueError("a slot lies outside the cache")
        layer, x = addressof(self._move), slots.buffer_info()[0]
        _kernels.run(native.MOVE_SLOTS, layer, x, NULL, NULL, len(pairs), NULL)


def _batch_for(x: Tensor, metadata: CpuAttentionMetadata) -> int:
    """Return the metadata's address, after checking that it describes these rows."""
    if not isinstance(x, Placeholder) and x.shape[0] != metadata.tokens:
        raise ValueError(f"expected {metadata.tokens} rows, got {x.shape[0]}")
    return metadata.address
