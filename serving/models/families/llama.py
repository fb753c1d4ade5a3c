"""Llama, and the models that share its architecture, such as SmolLM2."""

from typing import Any, ClassVar, Self

from serving.distributed.sharding import TensorSpec
from serving.layers.attention import Attention, attention_tensors
from serving.layers.decoder import DecoderLayer
from serving.layers.factory import LayerFactory
from serving.layers.mlp import Chain, Residual, gated_mlp_tensors
from serving.models.experts import ExpertsSpec
from serving.models.hf_config import read_dimensions
from serving.models.spec import ModelSpec
from serving.models.views import View
from serving.ops.base import Activation, Linear


class LlamaSpec(ModelSpec):
    """A subclass that sets `experts` gets them in place of its MLPs."""

    architecture = "LlamaForCausalLM"
    model_type = "llama"
    activation: ClassVar[Activation] = Activation.SILU
    mlp_norm_module: ClassVar[str] = "post_attention_layernorm"
    rotates_part_of_a_head: ClassVar[bool] = False  # if its config says so

    @classmethod
    def from_config(cls, config: Any) -> Self:
        return cls(**read_dimensions(config, cls.activation, cls.rotates_part_of_a_head))

    def experts_of(self, index: int) -> ExpertsSpec | None:
        return self.experts

    def layer_tensors(self, index: int) -> dict[str, TensorSpec]:
        layer, hidden = f"model.layers.{index}", self.hidden_size
        tensors = {f"{layer}.input_layernorm.weight": TensorSpec((hidden,))}
        tensors |= self.attention_tensors(index)
        tensors[f"{layer}.{self.mlp_norm_module}.weight"] = TensorSpec((hidden,))
        if experts := self.experts_of(index):
            return tensors | experts.tensors(f"{layer}.mlp", hidden)
        return tensors | gated_mlp_tensors(f"{layer}.mlp", hidden, self.intermediate_size)

    def attention_tensors(self, index: int) -> dict[str, TensorSpec]:
        sizes = self.hidden_size, self.heads, self.kv_heads, self.head_dim
        return attention_tensors(f"model.layers.{index}.self_attn", *sizes)

    def layer_views(self, index: int) -> dict[str, View]:
        experts = self.experts_of(index)
        return experts.views(f"model.layers.{index}.mlp", self.hidden_size) if experts else {}

    def build_layer(self, factory: LayerFactory, index: int) -> DecoderLayer:
        attention = self.build_attention(factory, index)
        return DecoderLayer(attention, Residual(self.build_mlp(factory, index)))

    def build_attention(self, factory: LayerFactory, index: int) -> Attention:
        layer = f"model.layers.{index}"
        return Attention(
            index,
            qkv_proj=factory.linear(
                f"{layer}.self_attn.q_proj",
                f"{layer}.self_attn.k_proj",
                f"{layer}.self_attn.v_proj",
                norm=self.build_norm(factory, f"{layer}.input_layernorm"),
            ),
            o_proj=factory.row_parallel_linear(f"{layer}.self_attn.o_proj"),
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            window=self.windows[index],
        )

    def build_mlp(self, factory: LayerFactory, index: int) -> Linear:
        layer = f"model.layers.{index}"
        norm = self.build_norm(factory, f"{layer}.{self.mlp_norm_module}")
        if experts := self.experts_of(index):
            return factory.summed(experts.build(factory, f"{layer}.mlp", norm, self.activation))
        return factory.summed(Chain(*factory.gated_mlp(f"{layer}.mlp", norm, self.activation)))
