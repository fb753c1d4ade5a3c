"""One layer of a transformer decoder."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from serving.layers.attention import Attention
from serving.layers.recurrent import GatedDeltaNet
from serving.ops.base import AttentionMetadata, KeyValueCache


@dataclass(frozen=True)
class DecoderLayer:
    """Attention and then a feed-forward block, each added to the residual stream."""

    attention: Attention | GatedDeltaNet
    mlp: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor, cache: KeyValueCache, metadata: AttentionMetadata) -> Tensor:
        return self.mlp(self.attention(x, cache, metadata, residual=x))
