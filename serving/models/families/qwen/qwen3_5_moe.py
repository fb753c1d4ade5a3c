"""Qwen3.5 with a mixture of experts, and one more expert that every token uses through a gate."""

import copy
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from serving.distributed.sharding import TensorSpec
from serving.layers.factory import LayerFactory
from serving.layers.mlp import gated_mlp_tensors
from serving.models.experts import ExpertsSpec
from serving.models.families.qwen.qwen3_5 import Qwen35Spec
from serving.ops.base import Activation, Elementwise, Linear


@dataclass(frozen=True)
class Qwen35MoeSpec(Qwen35Spec):
    """`intermediate_size` is the shared expert's."""

    architecture = "Qwen3_5MoeForCausalLM"
    model_type = "qwen3_5_moe_text"

    @classmethod
    def from_config(cls, config: Any) -> Self:
        config = copy.copy(config)
        config.intermediate_size = config.shared_expert_intermediate_size
        sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
        return replace(super().from_config(config), experts=ExpertsSpec(*sizes))

    def layer_tensors(self, index: int) -> dict[str, TensorSpec]:
        shared, hidden = f"model.layers.{index}.mlp.shared_expert", self.hidden_size
        tensors = super().layer_tensors(index) | {f"{shared}_gate.weight": TensorSpec((1, hidden))}
        return tensors | gated_mlp_tensors(shared, hidden, self.intermediate_size)

    def build_mlp(self, factory: LayerFactory, index: int) -> Linear:
        assert self.experts is not None
        block, backend = f"model.layers.{index}.mlp", factory.backend
        norm = self.build_norm(factory, f"model.layers.{index}.{self.mlp_norm_module}")
        gate_up, down = factory.gated_mlp(f"{block}.shared_expert", norm, self.activation)
        gate = factory.unrounded_linear(f"{block}.shared_expert_gate", norm=norm)
        plain = Elementwise(self.hidden_size)
        add = backend.elementwise(plain)
        multiply = backend.elementwise(
            replace(plain, activation=Activation.SIGMOID, multiplies=True, broadcasts=True)
        )
        experts = self.experts.build(factory, block, norm)

        def mlp(x: Tensor, residual: Tensor | None = None) -> Tensor:
            return experts(x, add(multiply(gate(x), down(gate_up(x))), residual))

        return factory.summed(mlp)
