"""Activations in Triton, and the layer for the norms and gates that no product can fuse."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from serving.ops.base import SWIGLU_LIMIT, SWIGLU_SLOPE, Activation, Elementwise

BLOCK = 1024  # columns in one program, if there is no norm

SILU, GELU = tl.constexpr(Activation.SILU.value), tl.constexpr(Activation.GELU.value)
SIGMOID, TANH = tl.constexpr(Activation.SIGMOID.value), tl.constexpr(Activation.TANH.value)
CLAMPED_SWIGLU = tl.constexpr(Activation.CLAMPED_SWIGLU.value)
LIMIT, SLOPE = tl.constexpr(SWIGLU_LIMIT), tl.constexpr(SWIGLU_SLOPE)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == SILU:
        x = x * tl.sigmoid(x)
    elif ACTIVATION == GELU:
        x = x * tl.sigmoid(1.59576912 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == SIGMOID:
        x = tl.sigmoid(x)
    elif ACTIVATION == TANH:
        x = 2 * tl.sigmoid(2 * x) - 1
    return x


@triton.jit
def gated_unit(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == CLAMPED_SWIGLU:
        gate = tl.minimum(gate, LIMIT)
        result = gate * tl.sigmoid(gate * SLOPE) * (tl.minimum(tl.maximum(up, -LIMIT), LIMIT) + 1)
    else:
        result = activate(gate, ACTIVATION) * up
    return result


@triton.jit
def elementwise_kernel(
    x: tl.tensor,
    norm: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    GAIN: tl.constexpr,
    SCALE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    MULTIPLIES: tl.constexpr,
    BROADCASTS: tl.constexpr,
    SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
) -> None:
    """Compute one group of the columns of one row."""
    row = tl.program_id(0).to(tl.int64)
    place = tl.arange(0, PADDED_GROUP)
    column = tl.program_id(1) * GROUP + place
    mask = (place < GROUP) & (column < SIZE)
    offsets = row * SIZE + column
    value = tl.load(x + (row + 0 * column if BROADCASTS else offsets), mask, 0.0)
    if norm is not None:
        value *= tl.rsqrt(tl.sum(value * value) / GROUP + EPS) * tl.load(norm + place, mask, 0.0)
    value = activate(value * GAIN, ACTIVATION)
    if residual is not None:
        other = tl.load(residual + offsets, mask, 0.0)
        value = value * other if MULTIPLIES else value + other
    tl.store(out + offsets, value * SCALE, mask)


@dataclass(frozen=True)
class CudaElementwise:
    layer: Elementwise

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        layer, norm = self.layer, self.layer.norm
        group = len(norm.weight) if norm else BLOCK
        out = x.new_empty((len(x), layer.size))
        if len(x):
            elementwise_kernel[(len(x), triton.cdiv(layer.size, group))](
                x,
                norm.weight if norm else None,
                residual,
                out,
                EPS=norm.eps if norm else 0.0,
                GAIN=layer.gain,
                SCALE=layer.scale,
                ACTIVATION=layer.activation.value,
                MULTIPLIES=layer.multiplies,
                BROADCASTS=layer.broadcasts,
                SIZE=layer.size,
                GROUP=group,
                PADDED_GROUP=triton.next_power_of_2(group),
            )
        return out
