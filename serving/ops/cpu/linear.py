"""Builds the CPU's linear layers and embeddings, from float or quantised weights."""

from collections.abc import Sequence
from ctypes import addressof
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from serving.ops.base import Activation, RMSNorm
from serving.ops.cpu import _kernels, native, packing, quantised_packing
from serving.ops.cpu.native import NULL, address
from serving.ops.cpu.packing import FLOAT_FORMATS, Format
from serving.ops.cpu.program import Op
from serving.ops.memory import Arena
from serving.ops.quant.matrix import BLOCK, LEVEL_TABLES, Encoding, Matrix, QuantisedMatrix

LEVELS = {name: torch.tensor(table, dtype=torch.int8) for name, table in LEVEL_TABLES.items()}


@dataclass(frozen=True, slots=True)
class CpuLinear(Op):
    lookup_kernel: int = NULL  # if the layer holds one matrix, exactly as it was given

    def look_up(self, tokens: Tensor) -> Tensor:
        """Return rows of the layer's matrix, which makes it an embedding too."""
        tokens = tokens.long().contiguous()
        ids = tokens.tolist()
        if min(ids, default=0) < 0 or max(ids, default=0) >= self.outputs:
            raise IndexError("a token is outside the vocabulary")
        out = torch.empty((len(ids), self.inputs), dtype=torch.float32)
        layer, x = addressof(self.layer), tokens.data_ptr()
        _kernels.run(self.lookup_kernel, layer, x, NULL, out.data_ptr(), len(ids), NULL)
        return out


class CpuLinearMaker:
    """Packs one model's layers end to end in memory. It is a `LinearMaker`."""

    def __init__(self, instruction_set: str, int8: bool = False) -> None:
        self._floats, self._integers = native.INSTRUCTION_SETS[instruction_set]
        self._multiplies_bfloat16 = instruction_set == "avx512bf16"
        self._int8 = int8
        self._arena = Arena()

    def __call__(
        self,
        *weights: Matrix,
        bias: Tensor | None = None,
        norm: RMSNorm | None = None,
        gated: bool = False,
        activation: Activation = Activation.SILU,
    ) -> CpuLinear:
        outputs, inputs = zip(*(weight.shape for weight in weights), strict=True)
        if len(set(inputs)) > 1 or (gated and outputs != (outputs[0],) * 2):
            raise ValueError(f"matrices of {outputs} outputs by {inputs} inputs make no layer")
        gate = activation if gated else None
        quantised = [weight for weight in weights if isinstance(weight, QuantisedMatrix)]
        if len(quantised) == len(weights) and _can_multiply_as_integers(quantised):
            return self._integer_linear(quantised, bias, norm, gate)
        return self._float_linear(weights, bias, norm, gate)

    def _float_linear(
        self,
        weights: Sequence[Matrix],
        bias: Tensor | None,
        norm: RMSNorm | None,
        gate: Activation | None,
    ) -> CpuLinear:
        gated = gate is not None
        lanes = self._floats.lanes
        rows, inputs = sum(map(len, weights)), weights[0].shape[1]
        format_, packed = self._pack_floats(weights, gated)
        packed = self._arena.place(packed)
        if bias is not None:
            bias = packing.panels(bias.float().view(rows, 1), lanes, gated).contiguous()
        layer = native.Linear(
            weights=packed.data_ptr(),
            bias=NULL if bias is None else bias.data_ptr(),
            norm=address(norm.weight, inputs) if norm else NULL,
            format=format_,
            gated=gate or 0,
            inputs=inputs,
            outputs=rows // 2 if gated else rows,
            eps=norm.eps if norm else 0,
        )
        can_look_up = not gated and format_ not in (Format.INT8, Format.FP8)
        return CpuLinear(
            self._floats.linear,
            layer,
            inputs,
            layer.outputs,
            memory=(packed, bias, norm),
            weights=(packed.data_ptr(), packed.nbytes),
            lookup_kernel=self._floats.lookup if can_look_up else NULL,
        )

    def _pack_floats(self, weights: Sequence[Matrix], gated: bool) -> tuple[Format, Tensor]:
        lanes = self._floats.lanes
        fp8 = [
            weight
            for weight in weights
            if isinstance(weight, QuantisedMatrix)
            and weight.encoding is Encoding.FP8
            and weight.order is None
        ]
        if len(fp8) == len(weights):
            return Format.FP8, packing.pack_fp8(fp8, lanes, gated)
        tensors = [weight if isinstance(weight, Tensor) else weight.float() for weight in weights]
        matrix = torch.cat(tensors) if len(tensors) > 1 else tensors[0]
        if self._int8:
            format_ = Format.INT8
        elif matrix.dtype is torch.bfloat16 and self._multiplies_bfloat16:
            format_ = Format.BF16_PAIRS
        else:
            format_ = FLOAT_FORMATS[matrix.dtype]
        return format_, packing.pack(matrix, format_, lanes, gated)

    def _integer_linear(
        self,
        weights: Sequence[QuantisedMatrix],
        bias: Tensor | None,
        norm: RMSNorm | None,
        gate: Activation | None,
    ) -> CpuLinear:
        gated = gate is not None
        kernels, first = self._integers, weights[0]
        sizes = [len(weight) for weight in weights]
        biases = [None] * len(weights) if bias is None else bias.float().split(sizes)
        parts = (native.PackedMatrix * len(weights))()
        memory: list[object] = [parts, norm]
        part_bytes = []
        for index, (weight, own_bias) in enumerate(zip(weights, biases, strict=True)):
            packed = quantised_packing.pack(weight, kernels.lanes, kernels.strips)
            panels = self._arena.place(packed.panels)
            if own_bias is not None:
                own_bias = functional.pad(own_bias, (0, kernels.lanes * kernels.strips))
            memory += [panels, own_bias]
            part_bytes.append(panels.nbytes)
            parts[index] = native.PackedMatrix(
                panels=panels.data_ptr(),
                levels=LEVELS[weight.encoding].data_ptr() if weight.encoding in LEVELS else NULL,
                bias=NULL if own_bias is None else own_bias.data_ptr(),
                panel_bytes=panels.shape[1],
                outputs=packed.outputs,
                encoding=packed.encoding.value,
                affine=packed.affine,
                span_blocks=packed.span_blocks,
                wide=packed.wide,
                fine=packed.fine,
            )
        order = first.order
        if order is not None:
            order = functional.pad(order.int(), (0, -len(order) % BLOCK), value=-1)
        inputs = first.shape[1]
        layer = native.QuantisedLinear(
            parts=addressof(parts),
            order=NULL if order is None else order.data_ptr(),
            norm=address(norm.weight, inputs) if norm else NULL,
            part_count=len(parts),
            gated=gate or 0,
            inputs=inputs,
            outputs=sizes[0] if gated else sum(sizes),
            blocks=-(-first.codes.shape[1] // BLOCK),
            eps=norm.eps if norm else 0,
        )
        return CpuLinear(
            kernels.linear,
            layer,
            inputs,
            layer.outputs,
            memory=(memory, order),
            weights=(parts[0].panels, part_bytes[0] if gated else sum(part_bytes)),
            lookup_kernel=kernels.lookup if len(parts) == 1 and order is None else NULL,
        )


def _can_multiply_as_integers(weights: Sequence[QuantisedMatrix]) -> bool:
    """Tell whether all have integer codes, and can share one rounding of the inputs."""
    if any(weight.encoding is Encoding.FP8 for weight in weights):
        return False
    orders = {None if each.order is None else tuple(each.order.tolist()) for each in weights}
    return len(orders) == 1
