"""The shape of a Llama-family model."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # each layer's sliding window, or 0
    context: int
    eps: float
    frequencies: tuple[float, ...]  # rotary, after any scaling
    rotary_gain: float
    qk_norm: bool
    tied: bool

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def aux_layers(self) -> tuple[int, int, int]:
        """The layers whose inputs EAGLE-3 reads. They repeat in a model of under 7 layers."""
        return min(2, self.num_layers - 1), self.num_layers // 2, max(self.num_layers - 3, 0)

    def rotary(self, positions: int) -> Tensor:
        """[positions, cos | sin]"""
        angles = torch.outer(torch.arange(positions).float(), torch.tensor(self.frequencies))
        return torch.cat([angles.cos(), angles.sin()], 1) * self.rotary_gain

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """What a checkpoint must hold. It may also give any projection a bias."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm": (self.hidden_size,),
            "self_attn.q_proj": (queries, self.hidden_size),
            "self_attn.k_proj": (keys, self.hidden_size),
            "self_attn.v_proj": (keys, self.hidden_size),
            "self_attn.o_proj": (self.hidden_size, queries),
            "post_attention_layernorm": (self.hidden_size,),
            "mlp.gate_proj": (self.intermediate_size, self.hidden_size),
            "mlp.up_proj": (self.intermediate_size, self.hidden_size),
            "mlp.down_proj": (self.hidden_size, self.intermediate_size),
        }
        if self.qk_norm:
            layer |= {"self_attn.q_norm": (self.head_dim,), "self_attn.k_norm": (self.head_dim,)}
        shapes = {
            f"model.layers.{i}.{name}.weight": shape
            for i in range(self.num_layers)
            for name, shape in layer.items()
        }
        shapes["model.norm.weight"] = (self.hidden_size,)
        shapes["model.embed_tokens.weight"] = shapes[self.output_name] = (
            self.vocab_size,
            self.hidden_size,
        )
        return shapes

    @property
    def output_name(self) -> str:
        return "model.embed_tokens.weight" if self.tied else "lm_head.weight"

    def own_name(self, stored: str) -> str:
        """Ours, for a tensor's name in a file."""
        return stored

    def is_transposed(self, name: str) -> bool:
        """Whether a file holds it as [inputs, outputs]."""
        return False
