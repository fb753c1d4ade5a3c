"""The torch back end's layers that hold no cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from serving.ops.base import Activation, Elementwise, Expert, RMSNorm, Router
from serving.ops.quant.int8 import round_trip
from serving.ops.quant.matrix import Matrix

TILE_ROWS = 8


class TorchLinear:
    def __init__(
        self,
        *weights: Matrix,
        bias: Tensor | None = None,
        norm: RMSNorm | None = None,
        gated: bool = False,
        activation: Activation = Activation.SILU,
        int8: bool = False,
    ) -> None:
        weight = torch.cat([matrix.float() for matrix in weights])
        if int8 and all(isinstance(matrix, Tensor) for matrix in weights):
            weight = round_trip(weight)
        self.outputs = len(weight) // 2 if gated else len(weight)
        self._weight = weight
        self._bias = None if bias is None else bias.float()
        self._norm = norm
        self._activation = activation if gated else None

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        tiles = functional.pad(x, (0, 0, 0, -len(x) % TILE_ROWS)).split(TILE_ROWS)
        out = torch.cat([self._multiply(tile) for tile in tiles])[: len(x)]
        return out if residual is None else residual + out

    def _multiply(self, x: Tensor) -> Tensor:
        out = functional.linear(self._norm(x) if self._norm else x, self._weight, self._bias)
        if self._activation is None:
            return out
        # Row by row, as the vector and scalar forms of silu round differently.
        return torch.stack([self._activation.gate(*pair) for pair in out.unflatten(1, (2, -1))])


@dataclass(frozen=True)
class TorchElementwise:
    layer: Elementwise

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        out = x.new_empty((len(x), self.layer.size))
        for row in range(len(x)):
            out[row] = self.layer(x[row], None if residual is None else residual[row])
        return out


@dataclass(frozen=True)
class TorchExperts:
    router: Router | None
    experts: Sequence[Expert]
    outputs: int

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.router:
            routes = [_route(self.router, logits) for logits in self.router.logits(x)]
            chosen, weights = (torch.stack(each) for each in zip(*routes, strict=True))
        else:
            x, chosen, weights = x[:, :-1], x[:, -1:].long() - 1, torch.ones(len(x), 1)
        results = x.new_zeros((*chosen.shape, self.outputs))
        for expert in chosen[chosen >= 0].unique().tolist():
            rows, ranks = (chosen == expert).nonzero(as_tuple=True)
            results[rows, ranks] = self.experts[expert].second(self.experts[expert].first(x[rows]))
        out = x.new_zeros((len(x), self.outputs)) if residual is None else residual
        for rank in range(chosen.shape[1]):
            out = out + weights[:, rank, None] * results[:, rank]
        return out


def _route(router: Router, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return one token's experts, the likeliest first, and their weights."""
    chosen = logits.argsort(descending=True, stable=True)[: router.top_k]
    weights = logits[chosen].softmax(0) if router.normalise else logits.softmax(0)[chosen]
    return chosen, weights if router.scales is None else weights * router.scales[chosen]
