"""Qwen3.5 and its successors: Gated DeltaNet in most layers, and gated attention in the others."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from serving.distributed.sharding import Dimension, TensorSpec
from serving.layers.attention import Attention, OutputGate, attention_tensors
from serving.layers.decoder import DecoderLayer
from serving.layers.factory import LayerFactory
from serving.layers.mlp import Residual
from serving.layers.recurrent import GatedDeltaNet
from serving.models.families.llama import LlamaSpec
from serving.models.views import View, split_rows
from serving.ops.base import Activation, Elementwise, RecurrentLayer

MTP_MODULES = {  # as stored, and as we name them
    "fc": "mtp_fc",
    "pre_fc_norm_embedding": "mtp_embedding_norm",
    "pre_fc_norm_hidden": "mtp_hidden_norm",
    "norm": "mtp_norm",
}


class DeltaShape(NamedTuple):
    """Of a whole recurrent layer, on all ranks together."""

    heads: int = 0  # of values
    key_heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    width: int = 0  # of the convolution

    @property
    def channels(self) -> dict[str, int]:
        keys = self.key_heads * self.key_dim
        return {"q": keys, "k": keys, "v": self.heads * self.value_dim}


@dataclass(frozen=True)
class Qwen35Spec(LlamaSpec):
    architecture = "Qwen3_5ForCausalLM"
    model_type = "qwen3_5_text"
    norm_offset = 1.0
    rotates_part_of_a_head = True
    can_be_draft_model = False
    renames = ((r"\.(A_log|dt_bias)$", r".\1.weight"),)

    recurrent_layers: frozenset[int] = frozenset()
    delta: DeltaShape = DeltaShape()  # noqa: RUF009

    @classmethod
    def from_config(cls, config: Any) -> Self:
        kinds = enumerate(config.layer_types)
        return replace(
            super().from_config(config),
            recurrent_layers=frozenset(i for i, kind in kinds if kind == "linear_attention"),
            delta=DeltaShape(
                config.linear_num_value_heads,
                config.linear_num_key_heads,
                config.linear_key_head_dim,
                config.linear_value_head_dim,
                config.linear_conv_kernel_dim,
            ),
        )

    def kv_shape(self, index: int) -> tuple[int, int]:
        return 0 if index in self.recurrent_layers else self.kv_heads, self.head_dim

    @property
    def state_size(self) -> int:
        delta = self.delta
        tail = (delta.width - 1) * sum(delta.channels.values())
        return len(self.recurrent_layers) * (tail + delta.channels["v"] * delta.key_dim)

    def canonical_name(self, stored: str) -> str:
        name = super().canonical_name(stored)
        for prefix, own in self._mtp_prefixes().items():
            if name.removeprefix("model.").startswith(prefix):
                return own + name.partition(prefix)[2]
        return name

    def is_extra(self, name: str) -> bool:
        return super().is_extra(name) or name.startswith(f"model.layers.{self.num_layers}.")

    def mtp_tensors(self) -> dict[str, TensorSpec]:
        layer, hidden = f"model.layers.{self.num_layers}", self.hidden_size
        own = {f"{layer}.{name}.weight": TensorSpec((hidden,)) for name in MTP_MODULES.values()}
        own[f"{layer}.mtp_fc.weight"] = TensorSpec((hidden, 2 * hidden))
        return own | self.layer_tensors(self.num_layers)

    def stored_mtp_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        tensors, block = dict(tensors), f"model.layers.{self.num_layers}.self_attn"
        parts = [tensors.pop(f"{block}.{part}.weight") for part in ("query", "output_gate")]
        by_head = torch.cat([part.unflatten(0, (self.heads, -1)) for part in parts], 1)
        tensors[f"{block}.q_proj.weight"] = by_head.flatten(0, 1)
        for prefix, own in self._mtp_prefixes().items():
            tensors = {name.replace(own, prefix): tensor for name, tensor in tensors.items()}
        return tensors

    def _mtp_prefixes(self) -> dict[str, str]:
        layer = f"model.layers.{self.num_layers}."
        modules = {f"mtp.{stored}.": f"{layer}{own}." for stored, own in MTP_MODULES.items()}
        return modules | {"mtp.layers.0.": layer}

    def attention_tensors(self, index: int) -> dict[str, TensorSpec]:
        if index in self.recurrent_layers:
            return self._delta_tensors(f"model.layers.{index}.linear_attn")
        block, sizes = f"model.layers.{index}.self_attn", (self.heads, self.kv_heads, self.head_dim)
        tensors = attention_tensors(block, self.hidden_size, *sizes, head_norms=True)
        queries = tensors.pop(f"{block}.q_proj.weight")
        return tensors | {f"{block}.query.weight": queries, f"{block}.output_gate.weight": queries}

    def layer_views(self, index: int) -> dict[str, View]:
        views, hidden = super().layer_views(index), self.hidden_size
        if index in self.recurrent_layers:
            block, channels = f"model.layers.{index}.linear_attn", self.delta.channels.items()
            projections = {f"{block}.in_proj_{part}.weight": size for part, size in channels}
            filters = {f"{block}.conv_{part}.weight": size for part, size in channels}
            views |= split_rows(f"{block}.in_proj_qkv.weight", projections, hidden)
            return views | split_rows(f"{block}.conv1d.weight", filters, 1, self.delta.width)
        block, size = f"model.layers.{index}.self_attn", self.head_dim
        both = View(f"{block}.q_proj.weight", (2 * self.heads * size, hidden), period=2 * size)
        views[f"{block}.query.weight"] = replace(both, stop=size)
        views[f"{block}.output_gate.weight"] = replace(both, start=size)
        return views

    def build_layer(self, factory: LayerFactory, index: int) -> DecoderLayer:
        if index not in self.recurrent_layers:
            return super().build_layer(factory, index)
        return DecoderLayer(
            self._build_delta(factory, index), Residual(self.build_mlp(factory, index))
        )

    def build_attention(self, factory: LayerFactory, index: int) -> Attention:
        block = f"model.layers.{index}.self_attn"
        norm = self.build_norm(factory, f"model.layers.{index}.input_layernorm")
        gate = Elementwise(
            self.heads * self.head_dim, activation=Activation.SIGMOID, multiplies=True
        )
        return Attention(
            index,
            factory.linear(f"{block}.query", f"{block}.k_proj", f"{block}.v_proj", norm=norm),
            gate=OutputGate(
                factory.linear(f"{block}.output_gate", norm=norm), factory.backend.elementwise(gate)
            ),
            o_proj=factory.row_parallel_linear(f"{block}.o_proj"),
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            q_norm=self.build_norm(factory, f"{block}.q_norm"),
            k_norm=self.build_norm(factory, f"{block}.k_norm"),
        )

    def _delta_tensors(self, block: str) -> dict[str, TensorSpec]:
        delta, hidden = self.delta, self.hidden_size

        def by_head(*shape: int, keys: bool = False, axis: int = 0) -> TensorSpec:
            dimension = Dimension.KV_HEADS if keys else Dimension.QUERY_HEADS
            return TensorSpec(shape, dimension, axis, heads=(delta.heads, delta.key_heads))

        tensors = {
            "in_proj_z": by_head(delta.channels["v"], hidden),
            "in_proj_b": by_head(delta.heads, hidden),
            "in_proj_a": by_head(delta.heads, hidden),
            "A_log": by_head(delta.heads),
            "dt_bias": by_head(delta.heads),
            "norm": TensorSpec((delta.value_dim,)),
            "out_proj": by_head(hidden, delta.channels["v"], axis=1),
        }
        for part, size in delta.channels.items():
            tensors[f"in_proj_{part}"] = by_head(size, hidden, keys=part != "v")
            tensors[f"conv_{part}"] = by_head(size, 1, delta.width, keys=part != "v")
        return {f"{block}.{name}.weight": tensor for name, tensor in tensors.items()}

    def _build_delta(self, factory: LayerFactory, index: int) -> GatedDeltaNet:
        block, delta = f"model.layers.{index}.linear_attn", self.delta
        norm = self.build_norm(factory, f"model.layers.{index}.input_layernorm")
        filters = torch.cat([factory.parameter(f"{block}.conv_{part}") for part in "qkv"])
        return GatedDeltaNet(
            index,
            factory.linear(*(f"{block}.in_proj_{part}" for part in "qkvz"), norm=norm),
            factory.unrounded_linear(f"{block}.in_proj_b", f"{block}.in_proj_a", norm=norm),
            factory.row_parallel_linear(f"{block}.out_proj"),
            RecurrentLayer(
                *factory.own_heads(delta.heads, delta.key_heads),
                delta.key_dim,
                delta.value_dim,
                filters=filters[:, 0].T.float().contiguous(),
                rates=-factory.parameter(f"{block}.A_log").float().exp(),
                time_bias=factory.parameter(f"{block}.dt_bias").float(),
                norm=factory.rms_norm(f"{block}.norm", self.eps),
            ),
        )
