"""Self-attention over the paged KV cache."""

from dataclasses import dataclass

from torch import Tensor

from serving.distributed.sharding import Dimension, TensorSpec
from serving.ops.base import AttentionLayer, AttentionMetadata, KeyValueCache, Linear, RMSNorm


@dataclass(frozen=True)
class OutputGate:
    projection: Linear  # of the layer's input
    multiply: Linear  # activates that, and multiplies it by the attention's output

    def __call__(self, x: Tensor, attended: Tensor) -> Tensor:
        return self.multiply(self.projection(x), attended)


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
    v_norm: RMSNorm | None = None  # this and the next three are as in `AttentionLayer`
    scale: float = 0
    sinks: Tensor | None = None
    borrows_from: int | None = None
    gate: OutputGate | None = None

    def __call__(
        self, x: Tensor, cache: KeyValueCache, metadata: AttentionMetadata, residual: Tensor | None
    ) -> Tensor:
        return self.output(x, cache.attend(self.index, self.qkv_proj(x), metadata), residual)

    def output(self, x: Tensor, attended: Tensor, residual: Tensor | None) -> Tensor:
        return self.o_proj(self.gate(x, attended) if self.gate else attended, residual)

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
            self.v_norm,
            self.scale,
            self.sinks,
            self.borrows_from,
        )


def attention_tensors(
    block: str, hidden: int, heads: int, kv_heads: int, head_dim: int, *, head_norms: bool = False
) -> dict[str, TensorSpec]:
    queries, keys, counts = heads * head_dim, kv_heads * head_dim, (heads, kv_heads)
    modules = {
        "q_proj": TensorSpec((queries, hidden), Dimension.QUERY_HEADS, heads=counts),
        "k_proj": TensorSpec((keys, hidden), Dimension.KV_HEADS, heads=counts),
        "v_proj": TensorSpec((keys, hidden), Dimension.KV_HEADS, heads=counts),
        "o_proj": TensorSpec((hidden, queries), Dimension.QUERY_HEADS, axis=1, heads=counts),
    }
    if head_norms:
        modules |= dict.fromkeys(("q_norm", "k_norm"), TensorSpec((head_dim,)))
    return {f"{block}.{name}.weight": tensor for name, tensor in modules.items()}
