"""Reads AutoAWQ's GEMM format, which packs the 4-bit codes of eight outputs into each word."""

from collections.abc import Container
from dataclasses import dataclass

from torch import Tensor

from serving.models.loader.quantised.convert import integer_matrix, unpack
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

BITS = 4


@dataclass(frozen=True)
class AwqScheme(Scheme):
    tile: Tile
    has_zeros: bool

    @classmethod
    def from_settings(cls, settings: Settings) -> "AwqScheme":
        settings.choice("bits", [BITS], BITS)
        for key in ("version", "format", "checkpoint_format"):  # by the program that wrote it
            settings.choice(key, ["gemm"], "gemm")
        if settings.values.get("backend") == "llm-awq":
            raise settings.refusal("backend", "only AutoAWQ's gemm layout is supported")
        if settings.values.get("rotation"):
            raise settings.refusal("rotation", "rotated activations are not supported")
        return cls(settings.group("group_size", 128), settings.get("zero_point", bool, True))

    def is_quantised(self, module: str, names: Container[str]) -> bool:
        return f"{module}.qweight" in names

    def check(self, module: str, shape: Shape, headers: Headers) -> None:
        outputs, inputs = shape
        _, groups = grid(shape, self.tile)
        expect(headers, f"{module}.qweight", ["I32"], (inputs, words(outputs, BITS)))
        expect(headers, f"{module}.scales", FLOATS, (groups, outputs))
        if self.has_zeros or f"{module}.qzeros" in headers:
            expect(headers, f"{module}.qzeros", ["I32"], (groups, words(outputs, BITS)))

    def read(self, module: str, shape: Shape, tensor: TensorReader) -> QuantisedMatrix:
        codes = _unpack_outputs(tensor(f"{module}.qweight"), shape[0])
        zeros = read_optional(tensor, f"{module}.qzeros")
        if zeros is not None:
            zeros = _unpack_outputs(zeros, shape[0])
        return integer_matrix(module, codes, BITS, self.tile, tensor(f"{module}.scales").T, zeros)


def _unpack_outputs(packed: Tensor, outputs: int) -> Tensor:
    """Unpack [n, words] to [outputs, n]. A word holds its even outputs, and then its odd ones."""
    codes = unpack(packed, BITS, packed.shape[1] * 8).T
    return codes.unflatten(0, (-1, 2, 4)).transpose(1, 2).flatten(0, 2)[:outputs]
