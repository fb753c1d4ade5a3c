"""Qwen3: Qwen2 with RMSNorm on each head's queries and keys."""

from dataclasses import replace

from serving.distributed.sharding import TensorSpec
from serving.layers.attention import Attention
from serving.layers.factory import LayerFactory
from serving.models.families.qwen.qwen2 import Qwen2Spec


class Qwen3Spec(Qwen2Spec):
    architecture = "Qwen3ForCausalLM"
    model_type = "qwen3"

    def layer_tensors(self, index: int) -> dict[str, TensorSpec]:
        attention = f"model.layers.{index}.self_attn"
        return super().layer_tensors(index) | {
            f"{attention}.q_norm.weight": TensorSpec((self.head_dim,)),
            f"{attention}.k_norm.weight": TensorSpec((self.head_dim,)),
        }

    def build_attention(self, factory: LayerFactory, index: int) -> Attention:
        attention = f"model.layers.{index}.self_attn"
        return replace(
            super().build_attention(factory, index),
            q_norm=self.build_norm(factory, f"{attention}.q_norm"),
            k_norm=self.build_norm(factory, f"{attention}.k_norm"),
        )
