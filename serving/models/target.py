"""The target: a Llama-family decoder over a flat batch of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from serving.models.checkpoint import Weights
from serving.ops.base import AttentionLayer, Backend, KeyValueCache, Linear, Norm, Segment


@dataclass(frozen=True)
class Layer:
    qkv: Linear
    attention_out: Linear
    gate_up: Linear
    down: Linear


class Target:
    def __init__(self, checkpoint: Weights, backend: Backend, *, int8: bool = False) -> None:
        self.spec = spec = checkpoint.spec
        self.backend = backend
        make = backend.linears(int8=int8)

        def norm(name: str) -> Norm:
            return Norm(backend.hold(checkpoint.tensor(f"{name}.weight")).float(), spec.eps)

        def linear(*names: str, norm: Norm | None = None, gated: bool = False) -> Linear:
            weights = [checkpoint.tensor(f"{name}.weight") for name in names]
            bias = None
            if f"{names[0]}.bias" in checkpoint:
                bias = torch.cat([checkpoint.tensor(f"{name}.bias") for name in names])
            return make(*weights, bias=bias, norm=norm, gated=gated)

        # First, while little else is in memory: packing it takes the largest temporary copies.
        self._output = make(checkpoint.tensor(spec.output_name), norm=norm("model.norm"))
        self._layers: list[Layer] = []
        self._qk_norms: list[list[Norm]] = []
        for i in range(spec.layers):
            layer = f"model.layers.{i}"
            attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
            before, after = (norm(f"{layer}.{at}_layernorm") for at in ("input", "post_attention"))
            self._layers.append(
                Layer(
                    linear(*(f"{attention}.{part}_proj" for part in "qkv"), norm=before),
                    linear(f"{attention}.o_proj"),
                    linear(f"{mlp}.gate_proj", f"{mlp}.up_proj", norm=after, gated=True),
                    linear(f"{mlp}.down_proj"),
                )
            )
            self._qk_norms.append([norm(f"{attention}.{p}_norm") for p in "qk" if spec.qk_norm])
        self._embedding = backend.hold(checkpoint.tensor("model.embed_tokens.weight"))

    def new_cache(self, pages: int, context: int) -> KeyValueCache:
        spec, rotary = self.spec, self.spec.rotary(context).to(self.backend.device)
        layers = [
            AttentionLayer(spec.heads, spec.kv_heads, spec.head_dim, rotary, window, *norms)
            for window, norms in zip(spec.windows, self._qk_norms, strict=True)
        ]
        return self.backend.cache(layers, pages)

    def embed(self, tokens: Sequence[int] | Tensor) -> Tensor:
        ids = tokens if isinstance(tokens, Tensor) else self.backend.upload(tokens)
        return self._embedding.index_select(0, ids).float()

    def forward(
        self,
        tokens: Sequence[int],
        segments: Sequence[Segment],
        cache: KeyValueCache,
        wanted: Sequence[int],
    ) -> tuple[Tensor, Tensor]:
        """Logits for the `wanted` rows, and every row's features: three taps and the last state."""
        layers = partial(self._run_layers, cache)
        features = cache.run(layers, self.embed(tokens), cache.plan(segments))
        states = features[:, -self.spec.width :].index_select(0, self.backend.upload(wanted))
        return self._output(states), features

    def _run_layers(self, cache: KeyValueCache, x: Tensor, plan: Any) -> Tensor:
        taps = dict.fromkeys(self.spec.taps, x)
        for i, layer in enumerate(self._layers):
            if i in taps:
                taps[i] = x
            x = layer.attention_out(cache.attend(i, layer.qkv(x), plan), x)
            x = layer.down(layer.gate_up(x), x)
        return torch.cat([*(taps[i] for i in self.spec.taps), x], 1)
