"""Rounds a draft model's float matrices to 8 bits, so that it runs on the integer kernels."""

from dataclasses import dataclass

from torch import Tensor

from serving.models.spec import ModelSpec, Weights
from serving.ops.quant.matrix import Matrix
from serving.ops.quant.rounding import round_to_int8


@dataclass(frozen=True)
class RoundedWeights:
    """Matrices that come quantised are left as they are."""

    base: Weights

    @property
    def spec(self) -> ModelSpec:
        return self.base.spec

    def __contains__(self, name: str) -> bool:
        return name in self.base

    def tensor(self, name: str) -> Tensor:
        return self.base.tensor(name)

    def matrix(self, name: str) -> Matrix:
        matrix = self.base.matrix(name)
        return round_to_int8(matrix) if isinstance(matrix, Tensor) else matrix
