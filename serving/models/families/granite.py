"""Granite: Llama with multipliers on its embeddings, scores, branches and logits."""

from dataclasses import dataclass, replace
from typing import Any, Self

from serving.layers.attention import Attention
from serving.layers.factory import LayerFactory
from serving.layers.mlp import Chain
from serving.models.experts import ExpertsSpec
from serving.models.families.llama import LlamaSpec
from serving.ops.base import Elementwise, Linear


@dataclass(frozen=True)
class GraniteSpec(LlamaSpec):
    architecture = "GraniteForCausalLM"
    model_type = "granite"

    score_scale: float = 0.0
    branch_scale: float = 1.0

    @classmethod
    def from_config(cls, config: Any) -> Self:
        return replace(
            super().from_config(config),
            embedding_scale=config.embedding_multiplier,
            logit_scale=1 / config.logits_scaling,
            score_scale=config.attention_multiplier,
            branch_scale=config.residual_multiplier,
        )

    def build_attention(self, factory: LayerFactory, index: int) -> Attention:
        attention = super().build_attention(factory, index)
        o_proj = self._scaled(factory, attention.o_proj)
        return replace(attention, o_proj=o_proj, scale=self.score_scale)

    def build_mlp(self, factory: LayerFactory, index: int) -> Linear:
        return self._scaled(factory, super().build_mlp(factory, index))

    def _scaled(self, factory: LayerFactory, branch: Linear) -> Linear:
        scale = Elementwise(self.hidden_size, gain=self.branch_scale)
        return Chain(branch, factory.backend.elementwise(scale))


class GraniteMoeSpec(GraniteSpec):
    architecture = "GraniteMoeForCausalLM"
    model_type = "granitemoe"
    renames = (
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.input_linear\.weight$", ".experts.gate_up_proj"),
        (r"\.output_linear\.weight$", ".experts.down_proj"),
        (r"\.router\.(layer\.)?", ".gate."),
    )

    @classmethod
    def from_config(cls, config: Any) -> Self:
        sizes = config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
        return replace(super().from_config(config), experts=ExpertsSpec(*sizes))
