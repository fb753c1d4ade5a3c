"""GPT-2, which can draft but cannot be the target."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from serving.models.loader.checkpoint import Weights
from serving.models.spec import ModelSpec
from serving.ops.base import AttentionLayer, Backend, KeyValueCache, Segment

PROJECTIONS = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")


@dataclass(frozen=True)
class Gpt2Spec(ModelSpec):
    """Its rotary frequencies are zero, which leaves queries and keys as they are."""

    @classmethod
    def of(cls, config: Any) -> "Gpt2Spec":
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
            frequencies=(0.0,) * (head_dim // 2),
            rotary_gain=1.0,
            qk_norm=False,
            tied=config.tie_word_embeddings,
        )

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        width, mlp = self.hidden_size, self.intermediate_size
        products = (3 * width, width), (width, width), (mlp, width), (width, mlp)
        layer: dict[str, tuple[int, ...]] = {"ln_1": (width,), "ln_2": (width,)}
        layer |= zip(PROJECTIONS, products, strict=True)
        parts = {f"h.{i}.{name}": layer[name] for i in range(self.num_layers) for name in layer}
        shapes = {"wpe.weight": (self.context, width), "wte.weight": (self.vocab_size, width)}
        return {**shapes, self.output_name: shapes["wte.weight"]} | {
            f"{name}.{kind}": size
            for name, shape in (parts | {"ln_f": (width,)}).items()
            for kind, size in (("weight", shape), ("bias", shape[:1]))
        }

    @property
    def output_name(self) -> str:
        return "wte.weight" if self.tied else "lm_head.weight"

    def own_name(self, stored: str) -> str:
        return stored.removeprefix("transformer.")

    def is_transposed(self, name: str) -> bool:
        return name.endswith(tuple(f"{projection}.weight" for projection in PROJECTIONS))


class Gpt2:
    """Called as `Target` is. A row's features are only its last state."""

    def __init__(self, weights: Weights, backend: Backend, *, int8: bool = False) -> None:
        self.spec = spec = weights.spec
        self.backend, make = backend, backend.linears(int8=int8)

        def norm(name: str) -> partial[Tensor]:
            gain, bias = (backend.hold(t).float() for t in pair(name))
            shape = [spec.hidden_size]
            return partial(
                functional.layer_norm, normalized_shape=shape, weight=gain, bias=bias, eps=spec.eps
            )

        def pair(name: str) -> tuple[Tensor, Tensor]:
            return weights.tensor(f"{name}.weight"), weights.tensor(f"{name}.bias")

        self._output, self._last_norm = make(weights.tensor(spec.output_name)), norm("ln_f")
        self._norms = [(norm(f"h.{i}.ln_1"), norm(f"h.{i}.ln_2")) for i in range(spec.num_layers)]
        self._layers = [
            [make(w, bias=b) for w, b in (pair(f"h.{i}.{name}") for name in PROJECTIONS)]
            for i in range(spec.num_layers)
        ]
        self._embedding = backend.hold(weights.tensor("wte.weight"))
        self._positions = backend.hold(weights.tensor("wpe.weight"))

    def new_cache(self, pages: int, context: int) -> KeyValueCache:
        spec, rotary = self.spec, self.spec.rotary(context).to(self.backend.device)
        layer = AttentionLayer(spec.heads, spec.heads, spec.head_dim, rotary)
        return self.backend.cache([layer] * spec.num_layers, pages)

    def forward(
        self,
        tokens: Sequence[int],
        segments: Sequence[Segment],
        cache: KeyValueCache,
        logits_indices: Sequence[int],
    ) -> tuple[Tensor, Tensor]:
        x = self.inputs(tokens, segments)
        states = cache.run(partial(self._run_layers, cache), x, cache.build_metadata(segments))
        return self.logits(states.index_select(0, self.backend.upload(logits_indices))), states

    def inputs(self, tokens: Sequence[int], segments: Sequence[Segment]) -> Tensor:
        upload = self.backend.upload
        positions = upload([at for segment in segments for at in segment.positions()])
        return self._embedding[upload(tokens)].float() + self._positions[positions]

    def attention(
        self, i: int, cache: KeyValueCache, x: Tensor, metadata: Any, residual: Tensor | None
    ) -> Tensor:
        qkv, attention_out, _, _ = self._layers[i]
        return attention_out(cache.attend(i, qkv(self._norms[i][0](x)), metadata), residual)

    def mlp(self, i: int, x: Tensor) -> Tensor:
        _, _, up, down = self._layers[i]
        return down(functional.gelu(up(self._norms[i][1](x)), approximate="tanh"), x)

    def logits(self, states: Tensor) -> Tensor:
        return self._output(self._last_norm(states))

    def _run_layers(self, cache: KeyValueCache, x: Tensor, metadata: Any) -> Tensor:
        for i in range(len(self._layers)):
            x = self.mlp(i, self.attention(i, cache, x, metadata, x))
        return x
