"""Feed-forward blocks. Each includes its input norm, and adds its result to the residual stream."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from serving.ops.base import Linear


@dataclass(frozen=True)
class GatedMLP:
    """SwiGLU. The activation is fused into `gate_up_proj`."""

    gate_up_proj: Linear
    down_proj: Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gate_up_proj(x), x)


@dataclass(frozen=True)
class GeluMLP:
    up_proj: Linear
    down_proj: Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.gelu(self.up_proj(x), approximate="tanh"), x)
