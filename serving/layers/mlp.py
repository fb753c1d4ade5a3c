"""Feed-forward blocks, and the ways in which layers are joined to the residual stream."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from serving.distributed.sharding import Dimension, TensorSpec
from serving.ops.base import Linear


@dataclass(frozen=True)
class Chain:
    """One layer after another. The second takes the residual."""

    first: Linear
    second: Linear

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.second(self.first(x), residual)


@dataclass(frozen=True)
class Sum:
    """Two layers side by side, whose results are added up."""

    first: Linear
    second: Linear

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.second(x, self.first(x, residual))


@dataclass(frozen=True)
class Residual:
    """Adds a branch's result to its input."""

    branch: Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.branch(x, x)


@dataclass(frozen=True)
class GeluMLP:
    up_proj: Linear
    down_proj: Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.gelu(self.up_proj(x), approximate="tanh"), x)


def gated_mlp_tensors(block: str, hidden: int, size: int) -> dict[str, TensorSpec]:
    return {
        f"{block}.gate_proj.weight": TensorSpec((size, hidden), Dimension.INTERMEDIATE),
        f"{block}.up_proj.weight": TensorSpec((size, hidden), Dimension.INTERMEDIATE),
        f"{block}.down_proj.weight": TensorSpec((hidden, size), Dimension.INTERMEDIATE, axis=1),
    }
