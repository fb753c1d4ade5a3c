"""The tuned CPU back end. The C kernels trust their arguments, so every shape is checked here."""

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
from serving.ops.cpu.packing import FLOAT_FORMATS, Format, pack, panels
from serving.ops.memory import Arena, huge_pages

GROUP_ROWS = 8  # tokens of one sequence that a thread attends for at a time
NULL = 0


def _address(tensor: Tensor | None, *shape: int) -> int:
    """Return the address of a dense float32 tensor, after checking that it has this shape."""
    if tensor is None:
        return NULL
    if tensor.shape != shape or tensor.dtype is not torch.float32 or not tensor.is_contiguous():
        raise ValueError(f"expected dense float32 {shape}, got {tensor.dtype} {tensor.shape}")
    return tensor.data_ptr()


def _norm_address(norm: RMSNorm | None, size: int) -> int:
    return _address(norm.weight, size) if norm else NULL


def _array_address(numbers: "array[int]") -> int:
    return numbers.buffer_info()[0]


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
        self._outputs = len(weight) // 2 if gated else len(weight)
        self._inputs = weight.shape[1]
        format_ = Format.INT8 if int8 else backend.float_format(weight.dtype)
        packed = arena.place(pack(weight, format_, backend.lanes, gated))
        if bias is not None:
            bias = panels(bias.float().view(len(weight), 1), backend.lanes, gated).contiguous()
        self._keep_alive = (packed, bias, norm)  # the kernel has only their addresses
        self._layer = (  # in the order in which csrc/module.c parses it
            backend.index,
            packed.data_ptr(),
            NULL if bias is None else bias.data_ptr(),
            int(format_),
            gated,
            self._inputs,
            self._outputs,
            _norm_address(norm, self._inputs),
            norm.eps if norm else 0.0,
        )

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = x.shape[0]
        out = x.new_empty((rows, self._outputs))
        x_address = _address(x, rows, self._inputs)
        residual_address = _address(residual, rows, self._outputs)
        _kernels.linear(self._layer, x_address, residual_address, out.data_ptr(), rows)
        return out


@dataclass(frozen=True, slots=True)
class CpuAttentionMetadata(AttentionMetadata):
    tokens: int
    arguments: tuple[int, ...]  # `rows`, `groups`, `lists` and `group_count` of csrc/ops.h
    keep_alive: tuple["array[int]", ...]


class CpuCache(KeyValueCache[CpuAttentionMetadata]):
    def __init__(self, instruction_set: int, layers: Sequence[AttentionLayer], pages: int) -> None:
        spec = layers[0]
        if spec.head_dim % 16:
            raise ValueError(f"the kernels need a head size divisible by 16, not {spec.head_dim}")
        self._keep_alive = layers
        self._shape = (len(layers), pages, spec.kv_heads, spec.head_dim)
        self._pages = pages
        self._max_positions = len(spec.rotary)
        self._qkv_size = (spec.heads + 2 * spec.kv_heads) * spec.head_dim
        self._output_size = spec.heads * spec.head_dim
        layer_bytes = pages * PAGE_SIZE * spec.kv_heads * spec.head_dim * torch.float32.itemsize
        self._keys = huge_pages(len(layers) * layer_bytes).view(len(layers), layer_bytes)
        self._values = huge_pages(len(layers) * layer_bytes).view(len(layers), layer_bytes)
        self._layers = [
            (  # in the order in which csrc/module.c parses it
                instruction_set,
                keys.data_ptr(),
                values.data_ptr(),
                _address(layer.rotary, self._max_positions, spec.head_dim),
                _norm_address(layer.q_norm, spec.head_dim),
                _norm_address(layer.k_norm, spec.head_dim),
                spec.heads,
                spec.kv_heads,
                spec.head_dim,
                layer.window,
                layer.q_norm.eps if layer.q_norm else 0.0,
            )
            for layer, keys, values in zip(layers, self._keys, self._values, strict=True)
        ]

    def build_metadata(self, segments: Sequence[Segment]) -> CpuAttentionMetadata:
        rows = array("i")  # a `Row` of csrc/ops.h for each token
        groups = array("i")  # the first row of each thread's task
        lists = array("i")  # each segment's page table, and then its tree's parent links
        tokens = 0
        for segment in segments:
            positions = segment.positions()
            pages = segment.pages
            if max(positions) >= self._max_positions or min(pages) < 0 or max(pages) >= self._pages:
                raise ValueError("a segment reaches outside the cache or the context")
            pages_at = len(lists)
            lists.extend(pages)
            parents_at = len(lists)
            lists.extend(segment.parents)
            for index, position in enumerate(positions, segment.start):
                rows.extend((position, index, segment.first, segment.trunk, pages_at, parents_at))
            groups.extend(range(tokens, tokens + segment.count, GROUP_ROWS))
            tokens += segment.count
        group_count = len(groups)
        groups.append(tokens)
        arrays = (rows, groups, lists)
        return CpuAttentionMetadata(tokens, (*map(_array_address, arrays), group_count), arrays)

    def attend(self, layer: int, qkv: Tensor, metadata: CpuAttentionMetadata) -> Tensor:
        out = qkv.new_empty((metadata.tokens, self._output_size))
        address = _address(qkv, metadata.tokens, self._qkv_size)
        _kernels.attention(self._layers[layer], metadata.arguments, address, out.data_ptr())
        return out

    def store(self, layer: int, qkv: Tensor, metadata: CpuAttentionMetadata) -> None:
        address = _address(qkv, metadata.tokens, self._qkv_size)
        _kernels.attention(self._layers[layer], metadata.arguments, address, NULL)

    def move(self, pairs: Sequence[tuple[int, int]]) -> None:
        slots = array("i", [slot for pair in pairs for slot in pair])
        if min(slots) < 0 or max(slots) >= self._pages * PAGE_SIZE:
            raise ValueError("a slot lies outside the cache")
        keys, values = self._keys.data_ptr(), self._values.data_ptr()
        _kernels.move(keys, values, *self._shape, _array_address(slots), len(pairs))


def instruction_sets() -> list[str]:
    """List the builds of the kernels that this processor can run, the fastest first."""
    return [name for name, _lanes in _kernels.instruction_sets()]


class CpuBackend(Backend):
    def __init__(self, instruction_set: str, threads: int) -> None:
        self.name = instruction_set
        self.index = instruction_sets().index(instruction_set)
        self.lanes = dict(_kernels.instruction_sets())[instruction_set]  # floats in a vector
        _kernels.set_threads(threads)

    def float_format(self, dtype: torch.dtype) -> Format:
        """Choose the packed format for unquantised weights of this type."""
        if dtype is torch.bfloat16 and self.name == "avx512bf16":
            return Format.BF16_PAIRS
        return FLOAT_FORMATS[dtype]

    def linears(self, *, int8: bool = False) -> LinearMaker:
        return partial(CpuLinear, self, Arena(), int8=int8)

    def cache(self, layers: Sequence[AttentionLayer], pages: int) -> CpuCache:
        return CpuCache(self.index, layers, pages)
