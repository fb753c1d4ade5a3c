"""A back end that takes gradients, so that the networks that serve are the ones that train."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from serving.core.batch import Segment
from serving.ops.base import AttentionLayer, Backend, KeyValueCache, LinearMaker, RMSNorm
from serving.ops.reference import split_heads

LowRank = Mapping[Tensor, tuple[Tensor, Tensor]]  # a frozen matrix -> LoRA's up and down


def mixed_precision(device: str) -> torch.autocast:
    if device == "cuda":
        return torch.autocast(device, torch.bfloat16)
    return torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported())


class PlainLinear:
    """On weights that stay the caller's."""

    def __init__(
        self,
        *weights: Tensor,
        bias: Tensor | None = None,
        norm: RMSNorm | None = None,
        gated: bool = False,
        low_rank: LowRank | None = None,
    ) -> None:
        assert bias is None or not gated
        self._weights, self._bias, self._norm, self._gated = weights, bias, norm, gated
        self._low_rank = low_rank or {}

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows, x = len(x), self._norm(x) if self._norm else x
        if torch.is_autocast_enabled("cpu"):  # it compiles a product for each new shape
            x = functional.pad(x, (0, 0, 0, -rows % 32))
        parts = [self._multiply(x, weight)[:rows] for weight in self._weights]
        if self._gated:
            return functional.silu(parts[0]) * parts[1]
        out = (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).float()
        out = out if self._bias is None else out + self._bias
        return out if residual is None else residual + out

    def _multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        out = functional.linear(x, weight)
        if factors := self._low_rank.get(weight):
            out = out + functional.linear(functional.linear(x, factors[1]), factors[0])
        return out


class WholeTexts(KeyValueCache):
    """Caches nothing: each segment is a text from its start."""

    def __init__(self, layers: Sequence[AttentionLayer]) -> None:
        self._layers = layers

    def build_metadata(self, segments: Sequence[Segment]) -> list[int]:
        return [segment.count for segment in segments]

    def attend(self, layer: int, qkv: Tensor, metadata: list[int]) -> Tensor:
        spec, attended = self._layers[layer], []
        for text in qkv.split(metadata):
            at = torch.arange(len(text))
            queries, keys, values = split_heads(spec, text, at)
            behind = at[:, None] - at
            visible = (behind >= 0) & (behind < (spec.window or len(text)))
            attended.append(attend(queries, keys, values, visible))
        return torch.cat(attended)

    def store(self, layer: int, qkv: Tensor, metadata: list[int]) -> None:
        raise NotImplementedError

    def move(self, pairs: Sequence[tuple[int, int]]) -> None:
        raise NotImplementedError


def attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    """Written out, as torch's fused attention is several times slower backwards on a CPU."""
    with torch.autocast("cpu", enabled=False):  # too small and varied to gain from bfloat16
        grouped = queries.unflatten(1, (keys.shape[1], -1)) * queries.shape[-1] ** -0.5
        scores = torch.einsum("qhgd,khd->hgqk", grouped, keys)
        weights = (scores + visible.float().log()).softmax(-1)
        return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1)


class TrainingBackend(Backend):
    name = "training"

    def __init__(self, low_rank: LowRank, device: str) -> None:
        self._low_rank, self.device = low_rank, torch.device(device)

    def upload(self, numbers: Sequence[int]) -> Tensor:
        return super().upload(numbers).to(self.device)

    def hold(self, tensor: Tensor) -> Tensor:
        return tensor

    def linears(self, *, int8: bool = False) -> LinearMaker:
        return partial(PlainLinear, low_rank=self._low_rank)

    def cache(self, layers: Sequence[AttentionLayer], pages: int) -> WholeTexts:
        return WholeTexts(layers)
