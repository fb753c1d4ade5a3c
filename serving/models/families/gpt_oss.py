"""gpt-oss: Mixtral with attention sinks, biases everywhere, and a clamped SwiGLU."""

from dataclasses import replace
from typing import Any, Self

from conf.errors import UserError
from serving.distributed.sharding import Dimension, TensorSpec
from serving.layers.attention import Attention
from serving.layers.factory import LayerFactory
from serving.models.families.mixtral import MixtralSpec
from serving.models.views import View
from serving.ops.base import SWIGLU_LIMIT, SWIGLU_SLOPE, Activation


class GptOssSpec(MixtralSpec):
    architecture = "GptOssForCausalLM"
    model_type = "gpt_oss"
    activation = Activation.CLAMPED_SWIGLU
    renames = ((r"\.router\.", ".gate."), (r"\.sinks$", ".sinks.weight"))

    @classmethod
    def from_config(cls, config: Any) -> Self:
        limit = getattr(config, "swiglu_limit", SWIGLU_LIMIT)
        if (limit, getattr(config, "swiglu_alpha", SWIGLU_SLOPE)) != (SWIGLU_LIMIT, SWIGLU_SLOPE):
            raise UserError("only gpt-oss's own swiglu_limit and swiglu_alpha are supported")
        return super().from_config(config)

    def layer_tensors(self, index: int) -> dict[str, TensorSpec]:
        tensors = super().layer_tensors(index)
        for name in self.layer_views(index):
            if name.endswith(".bias"):
                tensors[name] = TensorSpec(tensors[name.removesuffix("bias") + "weight"].shape[:1])
        sinks = TensorSpec((self.heads,), Dimension.QUERY_HEADS)
        return tensors | {f"model.layers.{index}.self_attn.sinks.weight": sinks}

    def layer_views(self, index: int) -> dict[str, View]:
        """The matrices are stored transposed, and the gate's rows alternate with the up's."""
        assert self.experts is not None
        count, size, hidden = self.experts.count, self.intermediate_size, self.hidden_size
        experts = f"model.layers.{index}.mlp.experts"
        gate_up = View(f"{experts}.gate_up_proj", (count, hidden, 2 * size), period=2)
        stacks = {
            "gate_proj": replace(gate_up, stop=1),
            "up_proj": replace(gate_up, start=1),
            "down_proj": View(f"{experts}.down_proj", (count, size, hidden)),
        }
        views = {}
        for expert in range(count):
            for part, stack in stacks.items():
                own, name = replace(stack, index=expert), f"{experts}.{expert}.{part}"
                views[f"{name}.weight"] = replace(own, transposed=True)
                views[f"{name}.bias"] = replace(own, name=f"{own.name}_bias", shape=own.shape[::2])
        return views

    def build_attention(self, factory: LayerFactory, index: int) -> Attention:
        sinks = factory.parameter(f"model.layers.{index}.self_attn.sinks").float()
        return replace(super().build_attention(factory, index), sinks=sinks)
