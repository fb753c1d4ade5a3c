"""Reads the format of AutoGPTQ and GPTQModel, which packs consecutive inputs into each word."""

import re
from collections.abc import Container
from dataclasses import dataclass

from serving.models.loader.quantised.convert import in_group_order, integer_matrix, unpack
from serving.models.loader.quantised.scheme import (
    FLOATS,
    Headers,
    Scheme,
    Shape,
    TensorReader,
    expect,
    grid,
    read_optional,
    words,
)
from serving.models.loader.quantised.settings import Settings, Tile
from serving.ops.quant.matrix import QuantisedMatrix

# Version 1 stores each zero point less one. GPTQModel subtracts from whole words, so a zero point
# of 0 borrows from its neighbour, and only adding to whole words undoes that.
ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}


@dataclass(frozen=True)
class GptqLayout:
    bits: int
    tile: Tile
    act_order: bool

    @classmethod
    def from_settings(cls, settings: Settings) -> "GptqLayout":
        return cls(
            settings.choice("bits", [4, 8]),
            settings.group("group_size", 128),
            settings.get("desc_act", bool, False),
        )


@dataclass(frozen=True)
class GptqScheme(Scheme):
    default: GptqLayout
    overrides: tuple[tuple[re.Pattern[str], GptqLayout], ...]  # by module: the first match counts
    is_version_1: bool

    @classmethod
    def from_settings(cls, settings: Settings) -> "GptqScheme":
        settings.choice("is_marlin_format", [False], False)
        settings.choice("pack_dtype", ["int32"], "int32")
        if settings.values.get("rotation"):
            raise settings.refusal("rotation", "rotated activations are not supported")
        if settings.values.get("adapter"):
            raise settings.refusal("adapter", "adapters are not supported")
        format_key = "checkpoint_format" if "checkpoint_format" in settings.values else "format"
        version = settings.choice(format_key, ["gptq", "gptq_v2"], "gptq")

        default = GptqLayout.from_settings(settings)
        dynamic = settings.section("dynamic")
        overrides = []
        for rule in dynamic.values:
            if rule.startswith("-:"):  # these modules are not quantised
                continue
            changes = dynamic.section(rule)
            layout = GptqLayout.from_settings(
                Settings(settings.values | changes.values, changes.path)
            )
            overrides.append((settings.pattern("dynamic", rule.removeprefix("+:")), layout))
        return cls(default, tuple(overrides), is_version_1=version == "gptq")

    def is_quantised(self, module: str, names: Container[str]) -> bool:
        return f"{module}.qweight" in names

    def check(self, module: str, shape: Shape, headers: Headers) -> None:
        layout = self._layout(module)
        outputs, inputs = shape
        _, groups = grid(shape, layout.tile)
        expect(headers, f"{module}.qweight", ["I32"], (words(inputs, layout.bits), outputs))
        expect(headers, f"{module}.scales", FLOATS, (groups, outputs))
        expect(headers, f"{module}.qzeros", ["I32"], (groups, words(outputs, layout.bits)))
        if (layout.act_order and groups > 1) or f"{module}.g_idx" in headers:
            expect(headers, f"{module}.g_idx", ["I32", "I64"], (inputs,))

    def read(self, module: str, shape: Shape, tensor: TensorReader) -> QuantisedMatrix:
        layout = self._layout(module)
        outputs, inputs = shape
        codes = unpack(tensor(f"{module}.qweight").T, layout.bits, inputs)
        packed_zeros = tensor(f"{module}.qzeros")
        if self.is_version_1:
            packed_zeros = packed_zeros + ONE_IN_EACH_CODE[layout.bits]
        zeros = unpack(packed_zeros, layout.bits, outputs).T
        scales = tensor(f"{module}.scales").T
        matrix = integer_matrix(module, codes, layout.bits, layout.tile, scales, zeros)
        return in_group_order(module, matrix, read_optional(tensor, f"{module}.g_idx"))

    def _layout(self, module: str) -> GptqLayout:
        matches = (layout for pattern, layout in self.overrides if pattern.match(module))
        return next(matches, self.default)
