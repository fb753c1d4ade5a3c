"""The EAGLE-3 head. This one definition serves and trains, under EAGLE-3's own tensor names.

A row pairs a state (the target's fused features at one token, or the head's own output) with the
embedding of the next token, and predicts the token after that.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from serving.models.spec import ModelSpec
from serving.ops.base import LinearMaker, Norm

FORMAT = 1


def head_shapes(spec: ModelSpec, vocabulary: int, mlp_width: int) -> dict[str, tuple[int, ...]]:
    width, queries, keys = spec.width, spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    return {
        "fc.weight": (width, 3 * width),
        "midlayer.input_layernorm.weight": (width,),
        "midlayer.hidden_norm.weight": (width,),
        "midlayer.self_attn.q_proj.weight": (queries, 2 * width),
        "midlayer.self_attn.k_proj.weight": (keys, 2 * width),
        "midlayer.self_attn.v_proj.weight": (keys, 2 * width),
        "midlayer.self_attn.o_proj.weight": (width, queries),
        "midlayer.post_attention_layernorm.weight": (width,),
        "midlayer.mlp.gate_proj.weight": (mlp_width, width),
        "midlayer.mlp.up_proj.weight": (mlp_width, width),
        "midlayer.mlp.down_proj.weight": (width, mlp_width),
        "norm.weight": (width,),
        "lm_head.weight": (vocabulary, width),
        "d2t": (vocabulary,),  # target id minus draft id
    }


class BadDrafterError(ValueError):
    pass


@dataclass(frozen=True)
class Drafter:
    """A head as it is stored and sent."""

    weights: bytes  # safetensors
    target: str  # the fingerprint of the model that it was trained for
    version: int | None = None
    format: int = FORMAT

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], target: str) -> "Drafter":
        return cls(save(dict(tensors)), target)

    def tensors(self, spec: ModelSpec, fingerprint: str) -> dict[str, Tensor]:
        """All the weights, checked, or BadDrafterError."""
        if self.format != FORMAT:
            raise BadDrafterError(f"it has format {self.format}, and this draftloop reads {FORMAT}")
        if self.target != fingerprint:
            raise BadDrafterError(f"it was trained for model {self.target}, not {fingerprint}")
        try:
            tensors = load(self.weights)
        except SafetensorError as error:
            raise BadDrafterError(f"its file is damaged: {error}") from None
        vocabulary = tensors.get("d2t", torch.empty(0)).numel()
        mlp_width = tensors.get("midlayer.mlp.up_proj.weight", torch.empty(0)).numel() // spec.width
        shapes = head_shapes(spec, max(vocabulary, 1), max(mlp_width, 1))
        if odd := sorted(shapes.keys() ^ tensors.keys()):
            raise BadDrafterError(f"it is not a head: {odd[0]} is missing or unknown")
        for name, tensor in tensors.items():
            if tensor.shape != shapes[name] or tensor.is_floating_point() == (name == "d2t"):
                raise BadDrafterError(f"{name} has the wrong shape or type")
            if not tensor.isfinite().all():
                raise BadDrafterError(f"{name} is not finite")
        ids = token_ids(tensors)
        if ids.min() < 0 or ids.max() >= spec.vocabulary:
            raise BadDrafterError("its vocabulary reaches outside the target's")
        return tensors


def token_ids(tensors: Mapping[str, Tensor]) -> Tensor:
    """The target's id for each of the head's outputs."""
    return tensors["d2t"] + torch.arange(len(tensors["d2t"]), device=tensors["d2t"].device)


class Head:
    """Attention is the caller's: paged when serving, unrolled when training."""

    def __init__(self, tensors: Mapping[str, Tensor], spec: ModelSpec, make: LinearMaker) -> None:
        def layer(name: str) -> Tensor:
            return tensors[f"midlayer.{name}.weight"]

        def norm(weight: Tensor) -> Norm:
            return Norm(weight.float(), spec.eps)

        self.token_ids = token_ids(tensors)
        self.fuse = make(tensors["fc.weight"])
        self._embedding_norm = norm(layer("input_layernorm"))
        self._state_norm = norm(layer("hidden_norm"))
        self._qkv = make(*(layer(f"self_attn.{part}_proj") for part in "qkv"))
        self._attention_out = make(layer("self_attn.o_proj"))
        self._gate_up = make(
            layer("mlp.gate_proj"),
            layer("mlp.up_proj"),
            norm=norm(layer("post_attention_layernorm")),
            gated=True,
        )
        self._down = make(layer("mlp.down_proj"))
        self.logits = make(tensors["lm_head.weight"], norm=norm(tensors["norm.weight"]))

    def qkv(self, embeddings: Tensor, states: Tensor) -> Tensor:
        return self._qkv(torch.cat([self._embedding_norm(embeddings), self._state_norm(states)], 1))

    def advance(self, states: Tensor, attended: Tensor) -> Tensor:
        states = self._attention_out(attended, states)
        return self._down(self._gate_up(states), states)
