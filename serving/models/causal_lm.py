"""The target: a Llama-family decoder over a flat batch of tokens, on one rank or several."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from serving.distributed.executor import TensorParallelExecutor
from serving.models.loader.checkpoint import Checkpoint, Weights
from serving.models.loader.sharded_weights import ShardedWeights, split
from serving.ops.base import AttentionLayer, Backend, KeyValueCache, Linear, RMSNorm, Segment


@dataclass(frozen=True)
class Layer:
    qkv: Linear
    attention_out: Linear
    gate_up: Linear
    down: Linear


class CausalLM:
    """With `ranks`, which must build it, each holds a shard, and every call runs on them all."""

    def __init__(
        self,
        weights: Weights,
        backend: Backend,
        int8: bool = False,
        executor: TensorParallelExecutor | None = None,
    ) -> None:
        self.spec = spec = weights.spec
        self.backend, self.executor = backend, executor or TensorParallelExecutor(backend)
        self._group = group = self.executor.group
        if group.size > 1:
            assert isinstance(weights, Checkpoint)
            weights = ShardedWeights(weights, group.rank, group.size)
        self._own, make = weights.spec, backend.linears(int8=int8)
        self._widths, self._vocabularies = (
            [len(part) for part in split(size, group.size)]
            for size in (spec.hidden_size, spec.vocab_size)
        )

        def norm(name: str) -> RMSNorm:
            return RMSNorm(backend.hold(weights.tensor(f"{name}.weight")).float(), spec.eps)

        def linear(*names: str, norm: RMSNorm | None = None, gated: bool = False) -> Linear:
            matrices = [weights.tensor(f"{name}.weight") for name in names]
            bias = None
            if f"{names[0]}.bias" in weights:
                bias = torch.cat([weights.tensor(f"{name}.bias") for name in names])
            return make(*matrices, bias=bias, norm=norm, gated=gated)

        # First, while little else is in memory: packing it takes the largest temporary copies.
        self.logits = make(weights.tensor(self._own.output_name), norm=norm("model.norm"))
        self._layers: list[Layer] = []
        self._qk_norms: list[list[RMSNorm]] = []
        for i in range(spec.num_layers):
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
        self._embedding = backend.hold(weights.tensor("model.embed_tokens.weight"))

    def new_cache(self, pages: int, context: int) -> KeyValueCache:
        return self.executor.build(self._new_cache, pages, context)

    def move(self, cache: KeyValueCache, pairs: Sequence[tuple[int, int]]) -> None:
        self.executor.call(cache.move, pairs)

    def embed(self, tokens: Sequence[int] | Tensor) -> Tensor:
        """Tokens that are on the device stay there."""
        if isinstance(tokens, Tensor):
            self._asked = tokens
            return self.executor.call(self._embed_asked, len(tokens))
        return self.executor.call(self.inputs, tokens)

    def forward(
        self,
        tokens: Sequence[int],
        segments: Sequence[Segment],
        cache: KeyValueCache,
        logits_indices: Sequence[int],
    ) -> tuple[Tensor, Tensor]:
        """Logits for the `wanted` rows, and every row's features: three taps and the last state."""
        return self.executor.call(self._forward, tokens, segments, cache, logits_indices)

    def inputs(self, tokens: Sequence[int], segments: Sequence[Segment] = ()) -> Tensor:
        return self._look_up(self.backend.upload(tokens))

    def attention(
        self, i: int, cache: KeyValueCache, x: Tensor, metadata: Any, residual: Tensor | None
    ) -> Tensor:
        layer = self._layers[i]
        return self._summed(layer.attention_out, cache.attend(i, layer.qkv(x), metadata), residual)

    def mlp(self, i: int, x: Tensor) -> Tensor:
        return self._summed(self._layers[i].down, self._layers[i].gate_up(x), x)

    def read(self, states: Tensor) -> Tensor:
        """The logits of the whole vocabulary."""
        return self._group.join(self.logits(states), self._vocabularies)

    def _summed(self, linear: Linear, x: Tensor, residual: Tensor | None) -> Tensor:
        return self._group.sum(linear(x, None if self._group.rank else residual))

    def _new_cache(self, pages: int, context: int) -> KeyValueCache:
        spec, rotary = self._own, self.spec.rotary(context).to(self.backend.device)
        layers = [
            AttentionLayer(spec.heads, spec.kv_heads, spec.head_dim, rotary, window, *norms)
            for window, norms in zip(spec.windows, self._qk_norms, strict=True)
        ]
        return self.backend.cache(layers, pages)

    def _embed_asked(self, count: int) -> Tensor:
        ids = self.backend.upload([0] * count) if self._group.rank else self._asked
        return self._look_up(self._group.spread(ids))

    def _look_up(self, ids: Tensor) -> Tensor:
        return self._group.join(self._embedding.index_select(0, ids).float(), self._widths)

    def _forward(
        self,
        tokens: Sequence[int],
        segments: Sequence[Segment],
        cache: KeyValueCache,
        logits_indices: Sequence[int],
    ) -> tuple[Tensor, Tensor]:
        layers = partial(self._run_layers, cache)
        features = cache.run(layers, self.inputs(tokens), cache.build_metadata(segments))
        states = features[:, -self.spec.hidden_size :].index_select(
            0, self.backend.upload(logits_indices)
        )
        return self.read(states), features

    def _run_layers(self, cache: KeyValueCache, x: Tensor, metadata: Any) -> Tensor:
        taps = dict.fromkeys(self.spec.aux_layers, x)
        for i in range(len(self._layers)):
            if i in taps:
                taps[i] = x
            x = self.mlp(i, self.attention(i, cache, x, metadata, x))
        return torch.cat([*(taps[i] for i in self.spec.aux_layers), x], 1)
