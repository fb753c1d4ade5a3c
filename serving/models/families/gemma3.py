"""Gemma 3: Qwen3 with GeGLU, a norm after each branch, and two kinds of attention layer."""

from dataclasses import dataclass, replace
from typing import Any, Self

from conf.errors import UserError
from serving.distributed.sharding import TensorSpec
from serving.layers.attention import Attention
from serving.layers.factory import LayerFactory
from serving.layers.mlp import Chain
from serving.layers.rotary import RotaryEmbedding
from serving.models.families.qwen.qwen3 import Qwen3Spec
from serving.models.hf_config import read_rotary
from serving.ops.base import Activation, Elementwise, Linear


@dataclass(frozen=True)
class Gemma3Spec(Qwen3Spec):
    architecture = "Gemma3ForCausalLM"
    model_type = "gemma3_text"
    activation = Activation.GELU
    norm_offset = 1.0
    mlp_norm_module = "pre_feedforward_layernorm"

    score_scale: float = 0.0
    global_rotary: RotaryEmbedding | None = None  # `rotary` is the sliding-window layers'

    @classmethod
    def from_config(cls, config: Any) -> Self:
        if config.attn_logit_softcapping or config.use_bidirectional_attention:
            raise UserError(
                "attn_logit_softcapping and use_bidirectional_attention are not supported"
            )
        return replace(
            super().from_config(config),
            embedding_scale=config.hidden_size**0.5,
            logit_cap=config.final_logit_softcapping or 0.0,
            score_scale=config.query_pre_attn_scalar**-0.5,
            global_rotary=read_rotary(config, config.head_dim, "full_attention"),
        )

    def rotary_of(self, index: int) -> RotaryEmbedding:
        return self.rotary if self.windows[index] else self.global_rotary or self.rotary

    def layer_tensors(self, index: int) -> dict[str, TensorSpec]:
        norms = ("post_attention_layernorm", "post_feedforward_layernorm")
        vector = TensorSpec((self.hidden_size,))
        return super().layer_tensors(index) | {
            f"model.layers.{index}.{name}.weight": vector for name in norms
        }

    def build_attention(self, factory: LayerFactory, index: int) -> Attention:
        attention = super().build_attention(factory, index)
        o_proj = self.normed(factory, attention.o_proj, index, "post_attention_layernorm")
        return replace(attention, o_proj=o_proj, scale=self.score_scale)

    def build_mlp(self, factory: LayerFactory, index: int) -> Linear:
        mlp = super().build_mlp(factory, index)
        return self.normed(factory, mlp, index, "post_feedforward_layernorm")

    def normed(
        self, factory: LayerFactory, branch: Linear, index: int, name: str, scale: float = 1.0
    ) -> Linear:
        """Put a norm after a branch. `scale` multiplies its sum with the residual."""
        norm = self.build_norm(factory, f"model.layers.{index}.{name}")
        layer = Elementwise(self.hidden_size, norm, scale=scale)
        return Chain(branch, factory.backend.elementwise(layer))
