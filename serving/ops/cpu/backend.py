"""The tuned CPU back end. The kernels trust their arguments, so every shape is checked here."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from serving.core.batch import PAGE_SIZE, Segment
from serving.ops.base import (
    AttentionLayer,
    AttentionMetadata,
    Backend,
    KeyValueCache,
    LinearMaker,
    RMSNorm,
)
from serving.ops.cpu import _kernels
from serving.ops.cpu.packing import BF16_PAIRS, FORMATS, pack, pack_int8, pack_pairs, panels
from serving.ops.memory import Arena, huge_pages

GROUP_ROWS = 8  # tokens of one sequence that a thread attends for at a time


def _address(tensor: Tensor | None, *shape: int) -> int:
    if tensor is None:
        return 0
    if tensor.shape != shape or tensor.dtype is not torch.float32 or not tensor.is_contiguous():
        raise ValueError(f"expected dense float32 {shape}, got {tensor.dtype} {tensor.shape}")
    return tensor.data_ptr()


class CpuLinear:
    def __init__(
        self,
        backend: "CpuBackend",
        arena: Arena,
        *weights: Tensor,
        bias: Tensor | None = None,
        norm: RMSNorm | None = None,
        gated: bool = False,
        int8: bool = False,
    ) -> None:
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        self._outputs, self._inputs = len(weight) // (1 + gated), weight.shape[1]
        pairs = backend.name == "avx512bf16" and weight.dtype is torch.bfloat16 and not int8
        layout = pack_int8 if int8 else pack_pairs if pairs else pack
        packed = arena.place(layout(weight, backend.lanes, gated))
        if bias is not None:
            bias = panels(bias.float().view(len(weight), 1), backend.lanes, gated).contiguous()
        self._keep_alive = (packed, bias, norm)
        self._layer = (
            backend.index,
            packed.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            BF16_PAIRS if pairs else FORMATS[packed.dtype],
            gated,
            self._inputs,
            self._outputs,
            _address(norm.weight, self._inputs) if norm else 0,
            norm.eps if norm else 0.0,
        )

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = x.shape[0]
        out = x.new_empty((rows, self._outputs))
        addresses = _address(x, rows, self._inputs), _address(residual, rows, self._outputs)
        _kernels.linear(self._layer, *addresses, out.data_ptr(), rows)
        return out


@dataclass(frozen=True, slots=True)
class CpuAttentionMetadata(AttentionMetadata):
    tokens: int
    arguments: tuple[int, ...]
    keep_alive: tuple["array[int]", ...]


class CpuCache(KeyValueCache[CpuAttentionMetadata]):
    def __init__(self, index: int, layers: Sequence[AttentionLayer], pages: int) -> None:
        self._keep_alive, spec = layers, layers[0]
        if spec.head_dim % 16:
            raise ValueError(f"the kernels need a head size divisible by 16, not {spec.head_dim}")
        self._shape = (len(layers), pages, spec.kv_heads, spec.head_dim)
        self._pages, self._positions = pages, len(spec.rotary)
        self._qkv_width = (spec.heads + 2 * spec.kv_heads) * spec.head_dim
        self._out_width = spec.heads * spec.head_dim
        size = len(layers) * pages * spec.kv_heads * spec.head_dim * PAGE_SIZE * 4
        self._keys, self._values = (huge_pages(size).view(len(layers), -1) for _ in range(2))
        self._layers = [
            (
                index,
                keys.data_ptr(),
                values.data_ptr(),
                _address(layer.rotary, self._positions, spec.head_dim),
                _address(layer.q_norm.weight, spec.head_dim) if layer.q_norm else 0,
                _address(layer.k_norm.weight, spec.head_dim) if layer.k_norm else 0,
                spec.heads,
                spec.kv_heads,
                spec.head_dim,
                layer.window,
                layer.q_norm.eps if layer.q_norm else 0.0,
            )
            for layer, keys, values in zip(layers, self._keys, self._values, strict=True)
        ]

    def build_metadata(self, segments: Sequence[Segment]) -> CpuAttentionMetadata:
        rows, groups, lists = array("i"), array("i"), array("i")
        tokens = 0
        for segment in segments:
            positions, pages = segment.positions(), segment.pages
            if max(positions) >= self._positions or not 0 <= min(pages) <= max(pages) < self._pages:
                raise ValueError("a segment reaches outside the cache or the context")
            shared = (segment.first, segment.trunk, len(lists), len(lists) + len(pages))
            lists.extend(pages)
            lists.extend(segment.parents)
            for index, position in enumerate(positions, segment.start):
                rows.extend((position, index, *shared))
            groups.extend(range(tokens, tokens + segment.count, GROUP_ROWS))
            tokens += segment.count
        groups.append(tokens)
        arrays = (rows, groups, lists)
        return CpuAttentionMetadata(
            tokens, (*(a.buffer_info()[0] for a in arrays), len(groups) - 1), arrays
        )

    def attend(self, layer: int, qkv: Tensor, metadata: CpuAttentionMetadata) -> Tensor:
        out = qkv.new_empty((metadata.tokens, self._out_width))
        address = _address(qkv, metadata.tokens, self._qkv_width)
        _kernels.attention(self._layers[layer], metadata.arguments, address, out.data_ptr())
        return out

    def store(self, layer: int, qkv: Tensor, metadata: CpuAttentionMetadata) -> None:
        address = _address(qkv, metadata.tokens, self._qkv_width)
        _kernels.attention(self._layers[layer], metadata.arguments, address, 0)

    def move(self, pairs: Sequence[tuple[int, int]]) -> None:
        slots = array("i", [slot for pair in pairs for slot in pair])
        if not 0 <= min(slots) <= max(slots) < self._pages * PAGE_SIZE:
            raise ValueError("a slot lies outside the cache")
        keys, values = self._keys.data_ptr(), self._values.data_ptr()
        _kernels.move(keys, values, *self._shape, slots.buffer_info()[0], len(pairs))


def instruction_sets() -> list[str]:
    """Those that this processor runs, the fastest first."""
    return [name for name, _ in _kernels.instruction_sets()]


class CpuBackend(Backend):
    def __init__(self, instruction_set: str, threads: int) -> None:
        self.name = instruction_set
        self.index = instruction_sets().index(instruction_set)
        self.lanes = _kernels.instruction_sets()[self.index][1]
        _kernels.set_threads(threads)

    def linears(self, *, int8: bool = False) -> LinearMaker:
        return partial(CpuLinear, self, Arena(), int8=int8)

    def cache(self, layers: Sequence[AttentionLayer], pages: int) -> CpuCache:
        return CpuCache(self.index, layers, pages)
