"""The structs of csrc/ops.h, and the kernels that this processor can run.

Importing this raises ImportError if the extension is missing, or was built from other sources.
"""

from ctypes import Structure, c_float, c_int, c_int64, c_void_p, sizeof
from typing import Any, NamedTuple

import torch
from torch import Tensor

from serving.ops.cpu import _kernels
from serving.ops.cpu._kernels import shared_kernels, struct_sizes

NULL = 0


def _fields(c_type: Any, *names: str) -> list[tuple[str, Any]]:
    return [(name, c_type) for name in names]


class Batch(Structure):
    _fields_ = (
        *_fields(c_void_p, "rows", "groups", "tasks", "lists", "runs"),
        *_fields(c_int, "group_count", "task_count", "partials", "run_count"),
    )


class Linear(Structure):
    _fields_ = (
        *_fields(c_void_p, "weights", "bias", "norm"),
        *_fields(c_int, "format", "gated", "inputs", "outputs"),
        ("eps", c_float),
    )


class PackedMatrix(Structure):
    _fields_ = (
        *_fields(c_void_p, "panels", "levels", "bias"),
        ("panel_bytes", c_int64),
        *_fields(c_int, "outputs", "encoding", "affine", "span_blocks", "wide", "fine"),
    )


class QuantisedLinear(Structure):
    _fields_ = (
        *_fields(c_void_p, "parts", "order", "norm"),
        *_fields(c_int, "part_count", "gated", "inputs", "outputs", "blocks"),
        ("eps", c_float),
    )


class Attention(Structure):
    _fields_ = (
        *_fields(c_void_p, "keys", "values", "rotary", "q_norm", "k_norm", "v_norm"),
        *_fields(c_void_p, "sinks", "page_map"),
        *_fields(c_int, "heads", "kv_heads", "head_dim", "rotary_dim", "window"),
        *_fields(c_int, "borrows", "half", "chunk"),
        *_fields(c_float, "eps", "scale"),
    )


class Recurrent(Structure):
    _fields_ = (
        *_fields(c_void_p, "states", "records", "filters", "rates", "time_bias", "norm"),
        ("state_stride", c_int64),
        *_fields(c_int, "heads", "key_heads", "key_dim", "value_dim", "width"),
        ("eps", c_float),
    )


class Elementwise(Structure):
    _fields_ = (
        ("norm", c_void_p),
        *_fields(c_int, "inputs", "outputs", "group", "activation", "multiply"),
        *_fields(c_float, "eps", "gain", "scale"),
    )


class Layer(Structure):
    _fields_ = _fields(c_void_p, "kernel", "layer")


class Experts(Structure):
    _fields_ = (
        ("router", Layer),
        *_fields(c_void_p, "layers", "scales"),
        *_fields(c_int, "count", "top_k", "inputs", "neurons", "outputs", "normalise"),
    )


class CopyColumns(Structure):
    _fields_ = _fields(c_int, "inputs", "outputs", "from_column", "to_column", "columns")


class MoveSlots(Structure):
    _fields_ = (("layers", c_void_p), ("count", c_int))


class Operand(Structure):
    _fields_ = _fields(c_int, "buffer", "offset")


class Instruction(Structure):
    _fields_ = (
        *_fields(c_void_p, "kernel", "layer"),
        *_fields(Operand, "x", "residual", "out"),
        ("next_weights", c_void_p),
        ("next_bytes", c_int64),
    )


class FloatKernels(Structure):
    _fields_ = (
        ("lanes", c_int),
        *_fields(c_void_p, "linear", "lookup", "attention", "recurrent", "elementwise"),
    )


class IntegerKernels(Structure):
    _fields_ = (*_fields(c_int, "lanes", "strips"), *_fields(c_void_p, "linear", "lookup"))


class InstructionSet(NamedTuple):
    floats: FloatKernels
    integers: IntegerKernels


if any(sizeof(globals()[name]) != size for name, size in struct_sizes().items()):
    raise ImportError("the CPU kernels were built from other sources")

INSTRUCTION_SETS = {  # the fastest first
    name: InstructionSet(FloatKernels.from_address(floats), IntegerKernels.from_address(integers))
    for name, floats, integers in _kernels.instruction_sets()
}
COPY_COLUMNS, MOVE_SLOTS, MIX_EXPERTS = shared_kernels()


def address(tensor: Tensor | None, *shape: int) -> int:
    """Return the address of a dense float32 tensor, after checking that it has this shape."""
    if tensor is None:
        return NULL
    if tensor.shape != shape or tensor.dtype is not torch.float32 or not tensor.is_contiguous():
        raise ValueError(f"expected dense float32 {shape}, got {tensor.dtype} {tensor.shape}")
    return tensor.data_ptr()
