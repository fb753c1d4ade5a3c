"""Mixtral: Mistral with a mixture of experts in each layer."""

from dataclasses import replace
from typing import Any, ClassVar, Self

from serving.models.experts import ExpertsSpec
from serving.models.families.mistral import MistralSpec
from serving.models.spec import Renames


class MixtralSpec(MistralSpec):
    architecture = "MixtralForCausalLM"
    model_type = "mixtral"
    renames: ClassVar[Renames] = (
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.w1\.", ".gate_proj."),
        (r"\.w2\.", ".down_proj."),
        (r"\.w3\.", ".up_proj."),
    )

    @classmethod
    def from_config(cls, config: Any) -> Self:
        sizes = config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
        return replace(super().from_config(config), experts=ExpertsSpec(*sizes))
