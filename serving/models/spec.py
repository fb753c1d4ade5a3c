"""The shape of a Llama-family model."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ModelSpec:
    vocabulary: int
    width: int
    mlp_width: int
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
    def layers(self) -> int:
        return len(self.windows)

    @property
    def taps(self) -> tuple[int, int, int]:
        """The layers whose inputs EAGLE-3 reads. They repeat in a model of under 7 layers."""
        return min(2, self.layers - 1), self.layers // 2, max(self.layers - 3, 0)

    def rotary(self, positions: int) -> Tensor:
        """[positions, cos | sin]"""
        angles = torch.outer(torch.arange(positions).float(), torch.tensor(self.frequencies))
        return torch.cat([angles.cos(), angles.sin()], 1) * self.rotary_gain

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """What a checkpoint must hold. It may also give any projection a bias."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm": (self.width,),
            "self_attn.q_proj": (queries, self.width),
            "self_attn.k_proj": (keys, self.width),
            "self_attn.v_proj": (keys, self.width),
            "self_attn.o_proj": (self.width, queries),
            "post_attention_layernorm": (self.width,),
            "mlp.gate_proj": (self.mlp_width, self.width),
            "mlp.up_proj": (self.mlp_width, self.width),
            "mlp.down_proj": (self.width, self.mlp_width),
        }
        if self.qk_norm:
            layer |= {"self_attn.q_norm": (self.head_dim,), "self_attn.k_norm": (self.head_dim,)}
        shapes = {
            f"model.layers.{i}.{name}.weight": shape
            for i in range(self.layers)
            for name, shape in layer.items()
        }
        shapes["model.norm.weight"] = (self.width,)
        shapes["model.embed_tokens.weight"] = shapes[self.output_name] = (
            self.vocabulary,
            self.width,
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
