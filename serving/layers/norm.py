"""Layer normalisation. RMSNorm is in serving/ops/base.py, since the kernels fuse it."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from serving.ops.base import Linear


@dataclass(frozen=True)
class LayerNorm:
    weight: Tensor
    bias: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)

    def before(self, linear: Linear) -> Linear:
        """Return a layer that normalises its input and then applies `linear`."""

        def normed(x: Tensor, residual: Tensor | None = None) -> Tensor:
            return linear(self(x), residual)

        return normed
