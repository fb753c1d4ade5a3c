"""GPT-2, which can be a draft model but not the target."""

from typing import Any, Self

from torch import Tensor

from conf.errors import UserError
from serving.distributed.sharding import TensorSpec
from serving.layers.attention import Attention
from serving.layers.decoder import DecoderLayer
from serving.layers.factory import LayerFactory
from serving.layers.mlp import GeluMLP
from serving.layers.norm import LayerNorm
from serving.layers.rotary import RotaryEmbedding
from serving.models.spec import ModelSpec

CONV1D_WEIGHTS = ("c_attn.weight", "c_proj.weight", "c_fc.weight")


class Gpt2Spec(ModelSpec):
    architecture = "GPT2LMHeadModel"
    model_type = "gpt2"
    can_be_target = False
    embedding_module = "wte"
    final_norm_module = "ln_f"

    @classmethod
    def from_config(cls, config: Any) -> Self:
        usual_scaling = config.scale_attn_weights and not config.scale_attn_by_inverse_layer_idx
        if config.activation_function != "gelu_new" or not usual_scaling:
            raise UserError("only GPT-2's own activation and attention scaling are supported")
        head_dim = config.n_embd // config.n_head
        return cls(
            vocab_size=config.vocab_size,
            hidden_size=config.n_embd,
            intermediate_size=config.n_inner or 4 * config.n_embd,
            heads=config.n_head,
            kv_heads=config.n_head,
            head_dim=head_dim,
            windows=(0,) * config.n_layer,
            context=config.n_positions,
            eps=config.layer_norm_epsilon,
            rotary=RotaryEmbedding.identity(head_dim),
            tied=config.tie_word_embeddings,
        )

    def tensors(self) -> dict[str, TensorSpec]:
        return super().tensors() | {
            "wpe.weight": TensorSpec((self.context, self.hidden_size)),
            "ln_f.bias": TensorSpec((self.hidden_size,)),
        }

    def layer_tensors(self, index: int) -> dict[str, TensorSpec]:
        hidden, intermediate = self.hidden_size, self.intermediate_size
        shapes = {
            "ln_1": (hidden,),
            "ln_2": (hidden,),
            "attn.c_attn": (3 * hidden, hidden),
            "attn.c_proj": (hidden, hidden),
            "mlp.c_fc": (intermediate, hidden),
            "mlp.c_proj": (hidden, intermediate),
        }
        tensors = {}
        for name, shape in shapes.items():
            tensors[f"h.{index}.{name}.weight"] = TensorSpec(shape)
            tensors[f"h.{index}.{name}.bias"] = TensorSpec(shape[:1])
        return tensors

    def build_layer(self, factory: LayerFactory, index: int) -> DecoderLayer:
        layer = f"h.{index}"
        attention_norm = factory.layer_norm(f"{layer}.ln_1", self.eps)
        mlp_norm = factory.layer_norm(f"{layer}.ln_2", self.eps)
        attention = Attention(
            index,
            qkv_proj=factory.linear(f"{layer}.attn.c_attn", norm=attention_norm),
            o_proj=factory.linear(f"{layer}.attn.c_proj"),
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
        )
        mlp = GeluMLP(
            up_proj=factory.linear(f"{layer}.mlp.c_fc", norm=mlp_norm),
            down_proj=factory.linear(f"{layer}.mlp.c_proj"),
        )
        return DecoderLayer(attention, mlp)

    def build_final_norm(self, factory: LayerFactory) -> LayerNorm:
        return factory.layer_norm(self.final_norm_module, self.eps)

    def build_position_embedding(self, factory: LayerFactory) -> Tensor:
        return factory.parameter("wpe")

    def canonical_name(self, stored: str) -> str:
        return stored.removeprefix("transformer.")

    def is_extra(self, name: str) -> bool:
        return name.endswith((".attn.bias", ".attn.masked_bias"))  # the causal mask

    def is_transposed(self, name: str) -> bool:
        return name.endswith(CONV1D_WEIGHTS)
