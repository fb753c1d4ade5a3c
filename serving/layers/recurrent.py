"""Linear attention by the gated delta rule (Gated DeltaNet)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from serving.ops.base import AttentionMetadata, KeyValueCache, Linear, RecurrentLayer


@dataclass(frozen=True)
class GatedDeltaNet:
    """Takes the place of a layer's attention, with its input norm and its projections."""

    index: int  # of its layer in the cache
    in_proj: Linear  # queries, keys, values and the output's gate
    gates_proj: Linear  # each head's update gate and time step
    out_proj: Linear
    recurrence: RecurrentLayer

    def __call__(
        self, x: Tensor, cache: KeyValueCache, metadata: AttentionMetadata, residual: Tensor | None
    ) -> Tensor:
        inputs = torch.cat([self.in_proj(x), self.gates_proj(x)], 1)
        return self.out_proj(cache.attend(self.index, inputs, metadata), residual)

    def cache_layer(self, rotary: Tensor, float16: bool) -> RecurrentLayer:
        return self.recurrence
