"""A differentiable back end, so that the networks that serve are also the ones that train."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from serving.core.batch import Segment
from serving.models.loader.checkpoint import dequantised
from serving.ops.base import (
    NO_EXTRAS,
    Activation,
    AttentionLayer,
    AttentionMetadata,
    Backend,
    CacheExtras,
    CacheLayer,
    Elementwise,
    Expert,
    KeyValueCache,
    Linear,
    LinearMaker,
    RMSNorm,
    Router,
)
from serving.ops.quant.matrix import Matrix
from serving.ops.reference.cache import split_heads
from serving.ops.select import has_bfloat16

MASKED = -1e30  # not infinite, as a padded query sees nothing
PAD_TOKENS_TO = 32  # under autocast, a CPU compiles a matrix product for each new shape


class LoraFactors(NamedTuple):
    up: Tensor
    down: Tensor


LoraByWeight = Mapping[Tensor, LoraFactors]  # keyed by the frozen matrix itself


def mixed_precision(device: str) -> torch.autocast:
    """Return a context that autocasts to bfloat16, if the device has instructions for it."""
    return torch.autocast(device, torch.bfloat16, enabled=has_bfloat16(device))


class AutogradLinear:
    """The layer that `LinearMaker` describes. It packs no weight, so gradients reach them all."""

    def __init__(
        self,
        *weights: Matrix,
        bias: Tensor | None = None,
        norm: RMSNorm | None = None,
        gated: bool = False,
        activation: Activation = Activation.SILU,
        lora: LoraByWeight | None = None,
    ) -> None:
        assert bias is None or not gated
        self._weights = [dequantised(weight) for weight in weights]
        self._bias = bias
        self._norm = norm
        self._activation = activation if gated else None
        self._lora = lora or {}

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        num_tokens = len(x)
        if self._norm:
            x = self._norm(x)
        if torch.is_autocast_enabled("cpu"):
            x = _pad_tokens(x.bfloat16())  # once, where autocast would for each product
        parts = [self._multiply(x, weight)[:num_tokens] for weight in self._weights]
        if self._activation:
            return self._activation.gate(*parts)
        out = (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).float()
        if self._bias is not None:
            out = out + self._bias
        return out if residual is None else residual + out

    def _multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        out = functional.linear(x, weight)
        if factors := self._lora.get(weight):
            out = torch.addmm(out, functional.linear(x, factors.down), factors.up.T)
        return out


@dataclass(frozen=True)
class PackedSequences(AttentionMetadata):
    segments: Sequence[Segment]


class TrainingAttention(KeyValueCache[PackedSequences]):
    """Causal attention with no pages. A segment's `state` numbers its sequence.

    A segment goes on from the keys and values of that sequence's segment in the pass before.
    """

    def __init__(self, layers: Sequence[AttentionLayer]) -> None:
        self._layers = layers
        self._earlier: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}  # by layer and sequence

    def build_metadata(self, segments: Sequence[Segment]) -> PackedSequences:
        return PackedSequences(segments)

    def attend(self, layer: int, qkv: Tensor, metadata: PackedSequences) -> Tensor:
        spec = self._layers[layer]
        outputs = []
        parts = qkv.split([segment.count for segment in metadata.segments])
        for segment, part in zip(metadata.segments, parts, strict=True):
            positions = torch.arange(segment.start, segment.trunk)
            queries, keys, values = split_heads(spec, part, positions)
            if spec.scale:
                queries = queries * (spec.scale * spec.head_dim**0.5)
            if segment.start:
                earlier_keys, earlier_values = self._earlier[layer, segment.state]
                keys, values = torch.cat([earlier_keys, keys]), torch.cat([earlier_values, values])
            self._earlier[layer, segment.state] = keys, values
            distance = positions[:, None] - torch.arange(segment.trunk)
            mask = (distance >= 0) & (distance < (spec.window or segment.trunk))
            outputs.append(attend(queries, keys, values, mask))
        return torch.cat(outputs)

    def store(self, layer: int, qkv: Tensor, metadata: PackedSequences) -> None:
        raise NotImplementedError("training keeps no pages")

    def move(self, pairs: Sequence[tuple[int, int]]) -> None:
        raise NotImplementedError("training keeps no pages")


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Run grouped-query attention, in which each query sees the keys that `mask` marks.

    It is written out, as the backward pass of torch's fused one is slower on a CPU.
    """
    count, heads, size = queries.shape
    kv_heads = keys.shape[1]
    bias = torch.where(mask.bool(), 0.0, MASKED)
    if torch.is_autocast_enabled("cpu"):
        queries, keys, values = (_pad_tokens(each.bfloat16()) for each in (queries, keys, values))
        padding = (0, len(keys) - mask.shape[1], 0, len(queries) - count)
        bias = functional.pad(bias.bfloat16(), padding, value=MASKED)
    grouped = (queries * size**-0.5).transpose(0, 1).reshape(kv_heads, -1, size)
    scores = grouped @ keys.permute(1, 2, 0)
    weights = (scores.view(heads, len(queries), -1) + bias).softmax(-1).view_as(scores)
    attended = (weights @ values.transpose(0, 1)).view(heads, -1, size)
    return attended[:, :count].transpose(0, 1).flatten(1)


def _pad_tokens(x: Tensor) -> Tensor:
    padding = -len(x) % PAD_TOKENS_TO
    return torch.cat([x, x.new_zeros(padding, *x.shape[1:])]) if padding else x


class AutogradBackend(Backend):
    name = "training"

    def __init__(self, lora: LoraByWeight, device: str) -> None:
        self.device = torch.device(device)
        self._lora = lora

    def upload(self, numbers: Sequence[int]) -> Tensor:
        return super().upload(numbers).to(self.device)

    def load_weight(self, tensor: Tensor) -> Tensor:
        """Use the tensor itself: it is already on the device."""
        return tensor

    def linears(self, *, int8: bool = False) -> LinearMaker:
        return partial(AutogradLinear, lora=self._lora)

    def elementwise(self, layer: Elementwise) -> Linear:
        return layer

    def experts(self, router: Router | None, experts: Sequence[Expert]) -> Linear:
        assert router is not None

        def mixture(x: Tensor, residual: Tensor | None = None) -> Tensor:
            logits = router.logits(x)
            best = logits.topk(router.top_k)
            probs = logits.softmax(1).gather(1, best.indices)
            weights = probs / probs.sum(1, keepdim=True) if router.normalise else probs
            out = torch.zeros_like(x) if residual is None else residual
            for index in best.indices.unique().tolist():
                rows, ranks = (best.indices == index).nonzero(as_tuple=True)
                result = experts[index].second(experts[index].first(x[rows]))
                out = out.index_add(0, rows, weights[rows, ranks, None] * result)
            return out

        return mixture

    def cache(
        self, layers: Sequence[CacheLayer], pages: int, extras: CacheExtras = NO_EXTRAS
    ) -> TrainingAttention:
        attention_layers = [layer for layer in layers if isinstance(layer, AttentionLayer)]
        assert len(attention_layers) == len(layers), "no drafter has recurrent layers"
        return TrainingAttention(attention_layers)
