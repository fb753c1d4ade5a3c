"""Qwen3-MoE: Qwen3 with a mixture of experts in most or all layers."""

from dataclasses import dataclass, replace
from typing import Any, Self

from serving.models.experts import ExpertsSpec
from serving.models.families.qwen.qwen3 import Qwen3Spec


@dataclass(frozen=True)
class Qwen3MoeSpec(Qwen3Spec):
    architecture = "Qwen3MoeForCausalLM"
    model_type = "qwen3_moe"

    dense_layers: frozenset[int] = frozenset()

    @classmethod
    def from_config(cls, config: Any) -> Self:
        sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
        dense = [i for i in range(config.num_hidden_layers) if (i + 1) % config.decoder_sparse_step]
        return replace(
            super().from_config(config),
            experts=ExpertsSpec(*sizes, normalise=config.norm_topk_prob),
            dense_layers=frozenset([*dense, *config.mlp_only_layers]),
        )

    def experts_of(self, index: int) -> ExpertsSpec | None:
        return None if index in self.dense_layers else self.experts
