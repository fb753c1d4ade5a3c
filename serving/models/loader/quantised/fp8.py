"""Reads `quant_method: fp8`: float8_e4m3fn weights, with a scale for the tensor or each block."""

from collections.abc import Container
from dataclasses import dataclass

from serving.models.loader.quantised.convert import fp8_matrix
from serving.models.loader.quantised.scheme import (
    FLOATS,
    Headers,
    Scheme,
    Shape,
    TensorReader,
    expect,
    expect_grid,
    read_optional,
)
from serving.models.loader.quantised.settings import PER_TENSOR, Settings, Tile
from serving.ops.quant.matrix import QuantisedMatrix


@dataclass(frozen=True)
class Fp8Scheme(Scheme):
    """The scale is `weight_scale` or `weight_scale_inv`. Either one multiplies the weights."""

    tile: Tile

    @classmethod
    def from_settings(cls, settings: Settings) -> "Fp8Scheme":
        settings.choice("fmt", ["e4m3"], "e4m3")
        if "weight_scale_semantics" in settings.values:  # the same names, but the scales divide
            raise settings.refusal("weight_scale_semantics", "GPTQModel's FP8 is not supported")
        if "weight_block_size" in settings.values:
            return cls(settings.block("weight_block_size"))
        return cls(PER_TENSOR)

    def is_quantised(self, module: str, names: Container[str]) -> bool:
        return f"{module}.weight_scale" in names or f"{module}.weight_scale_inv" in names

    def check(self, module: str, shape: Shape, headers: Headers) -> None:
        expect(headers, f"{module}.weight", ["F8_E4M3"], shape)
        scale = f"{module}.weight_scale"
        name = scale if scale in headers else f"{scale}_inv"
        expect_grid(headers, name, [*FLOATS, "F8_E8M0"], shape, self.tile)

    def read(self, module: str, shape: Shape, tensor: TensorReader) -> QuantisedMatrix:
        scales = read_optional(tensor, f"{module}.weight_scale")
        if scales is None:
            scales = tensor(f"{module}.weight_scale_inv")
        return fp8_matrix(module, tensor(f"{module}.weight"), self.tile, scales)
