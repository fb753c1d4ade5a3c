"""Gemma 4: Gemma 3 with larger heads in its global layers. The small models also have per-layer
embeddings and share keys and values between layers, and one has experts beside its MLPs."""

import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch

from conf.errors import UserError
from serving.distributed.sharding import TensorSpec
from serving.layers.attention import Attention, attention_tensors
from serving.layers.factory import LayerFactory
from serving.layers.mlp import Chain, Sum, gated_mlp_tensors
from serving.layers.per_layer_inputs import PerLayerInputs
from serving.models.experts import ExpertsSpec
from serving.models.families.gemma3 import Gemma3Spec
from serving.models.hf_config import read_dimensions, read_rotary, read_sliding_windows
from serving.models.views import View
from serving.ops.base import Activation, Elementwise, Linear, RMSNorm, Router

NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")
EXPERT_NORMS = (
    "post_feedforward_layernorm_1",
    "pre_feedforward_layernorm_2",
    "post_feedforward_layernorm_2",
    "router.scale",
)


class LayerShape(NamedTuple):
    """Of the whole layer, on all ranks together."""

    heads: int
    kv_heads: int
    head_dim: int
    intermediate_size: int
    borrows_from: int | None


@dataclass(frozen=True)
class Gemma4Spec(Gemma3Spec):
    architecture = "Gemma4ForCausalLM"
    model_type = "gemma4_text"
    norm_offset = 0.0
    can_be_draft_model = False
    renames = (
        (r"\.(layer_scalar|router\.scale|router\.per_expert_scale)$", r".\1.weight"),
        (r"\.router\.proj\.", ".mlp.gate."),
        (r"(\d)\.experts\.", r"\1.mlp.experts."),
    )

    shapes: tuple[LayerShape, ...] = ()
    per_layer_size: int = 0
    keys_are_values: bool = False  # in the global layers, before their norms

    @classmethod
    def from_config(cls, config: Any) -> Self:
        if config.use_bidirectional_attention == "all":
            raise UserError("use_bidirectional_attention is not supported")
        if (
            config.hidden_size_per_layer_input
            and config.vocab_size_per_layer_input != config.vocab_size
        ):
            raise UserError("vocab_size_per_layer_input must equal vocab_size")
        kinds = config.layer_types
        owners = kinds[: len(kinds) - config.num_kv_shared_layers]
        last_owner = {kind: index for index, kind in enumerate(owners)}
        if set(kinds) - set(owners):
            raise UserError("num_kv_shared_layers leaves some layers no keys to share")
        shapes = []
        for index, kind in enumerate(kinds):
            own, source = config.per_layer_config[index], None
            size = own.intermediate_size
            if index >= len(owners):
                source, size = last_owner[kind], 2 * size if config.use_double_wide_mlp else size
            heads = own.num_attention_heads, own.num_key_value_heads, own.head_dim
            shapes.append(LayerShape(*heads, size, source))
        sizes = config.num_experts, config.top_k_experts, config.moe_intermediate_size
        return replace(
            cls(**read_dimensions(config.per_layer_config[0], cls.activation)),
            windows=read_sliding_windows(config),
            embedding_scale=config.hidden_size**0.5,
            logit_cap=config.final_logit_softcapping or 0.0,
            experts=ExpertsSpec(*sizes) if config.enable_moe_block else None,
            global_rotary=read_rotary(config, shapes[-1].head_dim, "full_attention"),
            shapes=tuple(shapes),
            per_layer_size=config.hidden_size_per_layer_input or 0,
            keys_are_values=config.attention_k_eq_v,
        )

    def kv_shape(self, index: int) -> tuple[int, int]:
        own = self.shapes[index]
        return own.kv_heads if own.borrows_from is None else 0, own.head_dim

    def is_extra(self, name: str) -> bool:
        """A layer that borrows its keys and values may still have projections for them."""
        match = re.match(r"model\.layers\.(\d+)\.self_attn\.[kv]_", name)
        return super().is_extra(name) or bool(match and int(match[1]) < self.num_layers)

    def tensors(self) -> dict[str, TensorSpec]:
        if not self.per_layer_size:
            return super().tensors()
        width = self.num_layers * self.per_layer_size
        return super().tensors() | {
            "model.embed_tokens_per_layer.weight": TensorSpec((self.vocab_size, width)),
            "model.per_layer_model_projection.weight": TensorSpec((width, self.hidden_size)),
            "model.per_layer_projection_norm.weight": TensorSpec((self.per_layer_size,)),
        }

    def layer_tensors(self, index: int) -> dict[str, TensorSpec]:
        layer, hidden, own = f"model.layers.{index}", self.hidden_size, self.shapes[index]
        tensors = attention_tensors(f"{layer}.self_attn", hidden, *own[:3], head_norms=True)
        if own.borrows_from is not None:
            tensors = {name: each for name, each in tensors.items() if not self.is_extra(name)}
        tensors |= gated_mlp_tensors(f"{layer}.mlp", hidden, own.intermediate_size)
        shapes: dict[str, tuple[int, ...]] = {f"{name}_layernorm": (hidden,) for name in NORMS}
        shapes["layer_scalar"] = (1,)
        if self.experts:
            tensors |= self.experts.tensors(f"{layer}.mlp", hidden)
            shapes |= dict.fromkeys(EXPERT_NORMS, (hidden,))
            shapes["router.per_expert_scale"] = (self.experts.count,)
        if self.per_layer_size:
            shapes["per_layer_input_gate"] = (self.per_layer_size, hidden)
            shapes["per_layer_projection"] = (hidden, self.per_layer_size)
            shapes["post_per_layer_input_norm"] = (hidden,)
        return tensors | {
            f"{layer}.{name}.weight": TensorSpec(each) for name, each in shapes.items()
        }

    def layer_views(self, index: int) -> dict[str, View]:
        views, attention = super().layer_views(index), f"model.layers.{index}.self_attn"
        kv_heads, head_dim = self.kv_shape(index)
        if self.keys_are_values and kv_heads and not self.windows[index]:
            shape = (kv_heads * head_dim, self.hidden_size)
            views[f"{attention}.v_proj.weight"] = View(f"{attention}.k_proj.weight", shape)
        return views

    def build_attention(self, factory: LayerFactory, index: int) -> Attention:
        layer, own = f"model.layers.{index}", self.shapes[index]
        has_keys = own.borrows_from is None
        names = [f"{layer}.self_attn.{part}_proj" for part in ("qkv" if has_keys else "q")]
        qkv_proj = factory.linear(*names, norm=self.build_norm(factory, f"{layer}.input_layernorm"))
        o_proj = factory.row_parallel_linear(f"{layer}.self_attn.o_proj")
        return Attention(
            index,
            qkv_proj,
            self.normed(factory, o_proj, index, "post_attention_layernorm"),
            *factory.own_heads(own.heads, own.kv_heads),
            own.head_dim,
            self.windows[index],
            q_norm=self.build_norm(factory, f"{layer}.self_attn.q_norm"),
            k_norm=self.build_norm(factory, f"{layer}.self_attn.k_norm") if has_keys else None,
            v_norm=RMSNorm(torch.ones(own.head_dim, device=factory.backend.device), self.eps),
            scale=1.0,
            borrows_from=own.borrows_from,
        )

    def build_mlp(self, factory: LayerFactory, index: int) -> Linear:
        layer = f"model.layers.{index}"
        norm = self.build_norm(factory, f"{layer}.pre_feedforward_layernorm")
        mlp = factory.summed(Chain(*factory.gated_mlp(f"{layer}.mlp", norm, self.activation)))
        if self.experts:
            dense = self.normed(factory, mlp, index, "post_feedforward_layernorm_1")
            mlp = Sum(dense, self._build_experts(factory, index, self.experts))
        scale = 1.0 if self.per_layer_size else self._layer_scalar(factory, index)
        return self.normed(factory, mlp, index, "post_feedforward_layernorm", scale)

    def build_per_layer_inputs(self, factory: LayerFactory) -> PerLayerInputs | None:
        size, elementwise = self.per_layer_size, factory.backend.elementwise
        if not size:
            return None
        lookup = factory.embedding("model.embed_tokens_per_layer", None)
        norm = self.build_norm(factory, "model.per_layer_projection_norm")
        # The projection is to be scaled down before its norm, which only scales the norm's eps up.
        norm = replace(norm, eps=norm.eps * self.hidden_size)
        add = elementwise(Elementwise(self.num_layers * size, norm, scale=0.5**0.5))
        gates, outputs = [], []
        for index in range(self.num_layers):
            gates.append(factory.linear(f"model.layers.{index}.per_layer_input_gate"))
            output = factory.linear(f"model.layers.{index}.per_layer_projection")
            scale = self._layer_scalar(factory, index)
            outputs.append(self.normed(factory, output, index, "post_per_layer_input_norm", scale))
        return PerLayerInputs(
            size,
            lambda tokens: lookup(tokens) * size**0.5,
            Chain(factory.linear("model.per_layer_model_projection"), add),
            gates,
            elementwise(Elementwise(size, activation=Activation.GELU, multiplies=True)),
            outputs,
        )

    def _build_experts(self, factory: LayerFactory, index: int, experts: ExpertsSpec) -> Linear:
        layer = f"model.layers.{index}"
        gain = factory.parameter(f"{layer}.router.scale").float() * self.hidden_size**-0.5
        logits = factory.unrounded_linear(f"{layer}.mlp.gate", norm=RMSNorm(gain, self.eps))
        scales = factory.parameter(f"{layer}.router.per_expert_scale").float()
        router = Router(logits, experts.top_k, scales=scales)
        norm = self.build_norm(factory, f"{layer}.pre_feedforward_layernorm_2")
        mixture = experts.build(factory, f"{layer}.mlp", norm, self.activation, router)
        return self.normed(factory, factory.summed(mixture), index, "post_feedforward_layernorm_2")

    def _layer_scalar(self, factory: LayerFactory, index: int) -> float:
        return float(factory.weights.tensor(f"model.layers.{index}.layer_scalar.weight"))
