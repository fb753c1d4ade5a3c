"""Self-attention over the paged KV cache."""

from dataclasses import dataclass

from torch import Tensor

from serving.ops.base import AttentionLayer, AttentionMetadata, KeyValueCache, Linear, RMSNorm


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention with its input norm and its two projections."""

    index: int  # of its layer in the KV cache
    qkv_proj: Linear
    o_proj: Linear
    heads: int  # on this rank
    kv_heads: int
    head_dim: int
    window: int = 0  # 0: no sliding window
    q_norm: RMSNorm | None = None
    k_norm: RMSNorm | None = None

    def __call__(
        self, x: Tensor, cache: KeyValueCache, metadata: AttentionMetadata, residual: Tensor | None
    ) -> Tensor:
        return self.o_proj(cache.attend(self.index, self.qkv_proj(x), metadata), residual)

    def cache_layer(self, rotary: Tensor, float16: bool) -> AttentionLayer:
        """Describe this layer to a back end's KV cache."""
        return AttentionLayer(
            self.heads,
            self.kv_heads,
            self.head_dim,
            rotary,
            self.window,
            self.q_norm,
            self.k_norm,
            float16,
        )
