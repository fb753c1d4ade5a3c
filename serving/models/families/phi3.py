"""Phi-3 and Phi-4: Mistral with fused projections, and perhaps LongRoPE on a part of each head."""

from dataclasses import dataclass, replace
from typing import Any, Self

from serving.layers.rotary import RotaryEmbedding
from serving.models.families.mistral import MistralSpec
from serving.models.hf_config import read_rotary
from serving.models.views import View, split_rows


@dataclass(frozen=True)
class Phi3Spec(MistralSpec):
    """LongRoPE has two sets of frequencies, and transformers switches as a text grows.

    That would invalidate the KV cache, so as in vLLM the server's context chooses one for all.
    """

    architecture = "Phi3ForCausalLM"
    model_type = "phi3"
    rotates_part_of_a_head = True

    long_context: int = 0
    long_rotary: RotaryEmbedding | None = None

    @classmethod
    def from_config(cls, config: Any) -> Self:
        spec = super().from_config(config)
        if config.rope_parameters["rope_type"] != "longrope":
            return spec
        return replace(
            spec,
            context=config.rope_parameters["original_max_position_embeddings"],
            long_context=spec.context,
            long_rotary=read_rotary(config, spec.head_dim, partial=True, length=spec.context),
        )

    def for_context(self, tokens: int) -> Self:
        if self.long_rotary is None or tokens <= self.context:
            return self
        return replace(self, context=self.long_context, rotary=self.long_rotary)

    def layer_views(self, index: int) -> dict[str, View]:
        attention, mlp = f"model.layers.{index}.self_attn", f"model.layers.{index}.mlp"
        heads = {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads}
        qkv = {f"{attention}.{part}_proj.weight": heads[part] * self.head_dim for part in heads}
        gate_up = {f"{mlp}.{part}_proj.weight": self.intermediate_size for part in ("gate", "up")}
        views = split_rows(f"{attention}.qkv_proj.weight", qkv, self.hidden_size)
        return views | split_rows(f"{mlp}.gate_up_proj.weight", gate_up, self.hidden_size)
