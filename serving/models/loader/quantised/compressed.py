"""Reads the int4, int8 and FP8 formats of compressed-tensors, which llm-compressor writes.

The library itself is the tests' oracle. Serving does without it, since importing it takes over
100 MB in each process, and it no longer reads checkpoints with act-order.
"""

import re
from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import Tensor

from conf.errors import UserError
from serving.models.loader.quantised.convert import (
    fp8_matrix,
    in_group_order,
    integer_matrix,
    unpack,
)
from serving.models.loader.quantised.scheme import (
    FLOATS,
    Headers,
    Scheme,
    Shape,
    TensorReader,
    expect,
    expect_grid,
    grid,
    read_optional,
    words,
)
from serving.models.loader.quantised.settings import PER_CHANNEL, PER_TENSOR, Settings, Tile
from serving.ops.quant.matrix import QuantisedMatrix

FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
EMBEDDINGS = ("embed_tokens", "wte", "wpe")  # the modules of class Embedding


@dataclass(frozen=True)
class ConfigGroup:
    """How the modules of one of the config's `config_groups` are stored."""

    is_float: bool
    is_packed: bool
    bits: int
    tile: Tile
    symmetric: bool
    act_order: bool

    @classmethod
    def from_settings(cls, group: Settings, whole: Settings) -> "ConfigGroup":
        layout = (group if "format" in group.values else whole).choice("format", FORMATS)
        weights = group.section("weights")
        is_float = weights.choice("type", ["int", "float"], "int") == "float"
        if is_float and layout == "pack-quantized":
            raise weights.refusal("type", "pack-quantized holds only integers")
        return cls(
            is_float=is_float,
            is_packed=layout == "pack-quantized",
            bits=weights.choice("num_bits", [8] if is_float else [4, 8], 8),
            tile=_tile(weights),
            symmetric=weights.choice("symmetric", [True] if is_float else [True, False], True),
            act_order=weights.values.get("actorder") in (True, "group", "dynamic"),
        )


@dataclass(frozen=True)
class CompressedTensorsScheme(Scheme):
    """A module takes the group that names it, or else matches it, or else names its class."""

    by_name: dict[str, ConfigGroup]  # of a module or a class
    by_pattern: tuple[tuple[re.Pattern[str], ConfigGroup], ...]

    @classmethod
    def from_settings(cls, settings: Settings) -> "CompressedTensorsScheme":
        settings.section("sparsity_config").choice("format", ["dense"], "dense")
        _refuse_online_transforms(settings.section("transform_config").section("config_groups"))
        groups = settings.section("config_groups")
        by_name, by_pattern = {}, {}
        for name in groups.values:
            group = groups.section(name)
            if "weights" not in group.values:  # it quantises only activations
                continue
            parsed = ConfigGroup.from_settings(group, settings)
            for target in map(str, group.get("targets", list)):
                if target.startswith("re:"):
                    by_pattern[target] = group.pattern("targets", target[3:]), parsed
                else:
                    by_name[target] = parsed
        return cls(by_name, tuple(by_pattern[target] for target in sorted(by_pattern)))

    def is_quantised(self, module: str, names: Container[str]) -> bool:
        return f"{module}.weight_packed" in names or f"{module}.weight_scale" in names

    def check(self, module: str, shape: Shape, headers: Headers) -> None:
        group = self._group(module)
        outputs, inputs = shape
        if group.is_packed:
            packed_shape = outputs, words(inputs, group.bits)
            expect(headers, f"{module}.weight_packed", ["I32"], packed_shape)
        else:
            expect(headers, f"{module}.weight", ["F8_E4M3" if group.is_float else "I8"], shape)
        expect_grid(headers, f"{module}.weight_scale", FLOATS, shape, group.tile)

        zeros = f"{module}.weight_zero_point"
        rows, groups = grid(shape, group.tile)
        if not group.symmetric:
            if zeros in headers and headers[zeros][0] == "I32":
                expect(headers, zeros, ["I32"], (words(rows, group.bits), groups))
            else:
                expect_grid(headers, zeros, ["I8"], shape, group.tile)
        if (group.act_order and groups > 1) or f"{module}.weight_g_idx" in headers:
            expect(headers, f"{module}.weight_g_idx", ["I32", "I64"], (inputs,))

    def read(self, module: str, shape: Shape, tensor: TensorReader) -> QuantisedMatrix:
        group = self._group(module)
        scales = tensor(f"{module}.weight_scale")
        if group.is_float:
            matrix = fp8_matrix(module, tensor(f"{module}.weight"), group.tile, scales)
        else:
            codes = _codes(module, shape, group, tensor)
            zeros = None if group.symmetric else _zeros(module, shape, group, tensor)
            matrix = integer_matrix(module, codes, group.bits, group.tile, scales, zeros)
        groups = read_optional(tensor, f"{module}.weight_g_idx")
        if groups is None or (groups == -1).all():  # -1 is the library's mark for no order
            return matrix
        return in_group_order(module, matrix, groups)

    def _group(self, module: str) -> ConfigGroup:
        if module in self.by_name:
            return self.by_name[module]
        for pattern, group in self.by_pattern:
            if pattern.match(module):
                return group
        module_class = "Embedding" if module.endswith(EMBEDDINGS) else "Linear"
        if module_class not in self.by_name:
            raise UserError(f"{module} is quantised, but no group in config.json targets it")
        return self.by_name[module_class]


def _tile(weights: Settings) -> Tile:
    implied = "group" if "group_size" in weights.values else "tensor"
    strategy = weights.choice("strategy", ["tensor", "channel", "group", "block"], implied)
    if strategy == "group":
        return weights.group("group_size")
    if strategy == "block":
        return weights.block("block_structure")
    return PER_CHANNEL if strategy == "channel" else PER_TENSOR


def _refuse_online_transforms(transforms: Settings) -> None:
    """Accept only rotations that were folded into the weights, and need no work at run time."""
    for name in transforms.values:
        transform = transforms.section(name)
        for use in transform.get("apply", list, []):
            settings = Settings(use, f"{transform.path}.apply")
            settings.choice("location", ["weight_input", "weight_output"])


def _codes(module: str, shape: Shape, group: ConfigGroup, tensor: TensorReader) -> Tensor:
    """Read the weights as unsigned codes. Packed ones are stored so, and the others are signed."""
    if group.is_packed:
        return unpack(tensor(f"{module}.weight_packed"), group.bits, shape[1])
    codes = tensor(f"{module}.weight").view(torch.uint8) + (1 << (group.bits - 1))
    if int(codes.max()) >= 1 << group.bits:
        raise UserError(f"{module}.weight has values of more than the config's {group.bits} bits")
    return codes


def _zeros(module: str, shape: Shape, group: ConfigGroup, tensor: TensorReader) -> Tensor:
    """Read the zero points as unsigned codes. Packed ones run along the outputs."""
    zeros = tensor(f"{module}.weight_zero_point")
    if zeros.dtype == torch.int32:
        return unpack(zeros.T, group.bits, grid(shape, group.tile)[0]).T
    return zeros.int() + (1 << (group.bits - 1))
