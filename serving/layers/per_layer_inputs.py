"""Gemma 4's per-layer embeddings: a second input of each token, which every layer reads."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from serving.ops.base import Linear, Lookup


@dataclass(frozen=True)
class PerLayerInputs:
    size: int  # for one layer
    lookup: Lookup  # all the layers' embeddings, side by side
    projection: Linear  # of the token's own embedding, with the looked-up ones as its residual
    gates: Sequence[Linear]  # for each layer
    multiply: Linear
    outputs: Sequence[Linear]

    def mix(self, index: int, x: Tensor, inputs: Tensor) -> Tensor:
        """Add one layer's part of `projection`'s result to that layer's output."""
        own = inputs[:, index * self.size : (index + 1) * self.size].contiguous()
        return self.outputs[index](self.multiply(self.gates[index](x), own), x)
