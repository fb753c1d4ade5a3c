"""Llama, and the models that share its architecture, such as SmolLM2."""

from typing import Any, Self

from conf.errors import UserError
from serving.distributed.sharding import Dimension, TensorSpec
from serving.layers.attention import Attention
from serving.layers.decoder import DecoderLayer
from serving.layers.factory import LayerFactory
from serving.layers.mlp import GatedMLP
from serving.models.hf_config import read_rotary
from serving.models.spec import ModelSpec


class LlamaSpec(ModelSpec):
    architecture = "LlamaForCausalLM"
    model_type = "llama"

    @classmethod
    def from_config(cls, config: Any) -> Self:
        if config.hidden_act != "silu" or getattr(config, "rope_interleaved", False):
            raise UserError("only the silu activation and non-interleaved rope are supported")
        heads = config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        return cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            heads=heads,
            kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            windows=(0,) * config.num_hidden_layers,
            context=config.max_position_embeddings,
            eps=config.rms_norm_eps,
            rotary=read_rotary(config, head_dim),
            tied=config.tie_word_embeddings,
        )

    def layer_tensors(self, index: int) -> dict[str, TensorSpec]:
        hidden, intermediate = self.hidden_size, self.intermediate_size
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        modules = {
            "input_layernorm": TensorSpec((hidden,)),
            "self_attn.q_proj": TensorSpec((queries, hidden), Dimension.QUERY_HEADS),
            "self_attn.k_proj": TensorSpec((keys, hidden), Dimension.KV_HEADS),
            "self_attn.v_proj": TensorSpec((keys, hidden), Dimension.KV_HEADS),
            "self_attn.o_proj": TensorSpec((hidden, queries), Dimension.QUERY_HEADS, axis=1),
            "post_attention_layernorm": TensorSpec((hidden,)),
            "mlp.gate_proj": TensorSpec((intermediate, hidden), Dimension.INTERMEDIATE),
            "mlp.up_proj": TensorSpec((intermediate, hidden), Dimension.INTERMEDIATE),
            "mlp.down_proj": TensorSpec((hidden, intermediate), Dimension.INTERMEDIATE, axis=1),
        }
        return {f"model.layers.{index}.{name}.weight": spec for name, spec in modules.items()}

    def build_layer(self, factory: LayerFactory, index: int) -> DecoderLayer:
        return DecoderLayer(self.build_attention(factory, index), self.build_mlp(factory, index))

    def build_attention(self, factory: LayerFactory, index: int) -> Attention:
        layer = f"model.layers.{index}"
        return Attention(
            index,
            qkv_proj=factory.linear(
                f"{layer}.self_attn.q_proj",
                f"{layer}.self_attn.k_proj",
                f"{layer}.self_attn.v_proj",
                norm=factory.rms_norm(f"{layer}.input_layernorm", self.eps),
            ),
            o_proj=factory.row_parallel_linear(f"{layer}.self_attn.o_proj"),
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            window=self.windows[index],
        )

    def build_mlp(self, factory: LayerFactory, index: int) -> GatedMLP:
        layer = f"model.layers.{index}"
        return GatedMLP(
            gate_up_proj=factory.linear(
                f"{layer}.mlp.gate_proj",
                f"{layer}.mlp.up_proj",
                norm=factory.rms_norm(f"{layer}.post_attention_layernorm", self.eps),
                gated=True,
            ),
            down_proj=factory.row_parallel_linear(f"{layer}.mlp.down_proj"),
        )
