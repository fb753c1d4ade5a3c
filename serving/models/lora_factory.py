"""Builds a target's layers with LoRA adapters, of which each token of a pass may use one."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from serving.distributed.group import RankGroup
from serving.layers.factory import LayerFactory, TensorSource
from serving.layers.norm import LayerNorm
from serving.models.loader.checkpoint import Checkpoint
from serving.models.loader.lora import Factors
from serving.models.loader.sharded_weights import ShardedWeights
from serving.ops.base import Activation, Backend, Elementwise, Expert, Linear, RMSNorm


class LoraChoices:
    """The column that gives each token of the pass under way its adapter, from 1, or 0 for none."""

    column: Tensor


class LoraFactory(LayerFactory):
    """A layer's adapters are experts that the request chooses, so a token pays only for its own."""

    def __init__(
        self,
        whole: Checkpoint,
        weights: TensorSource,
        backend: Backend,
        group: RankGroup,
        int8: bool,
    ) -> None:
        super().__init__(weights, backend, group, int8)
        self.choices = LoraChoices()
        self._adapters = [adapter.read(whole.spec) for adapter in whole.loras]
        self._shapes = whole.spec.tensor_shapes()

    def linear(
        self,
        *names: str,
        norm: RMSNorm | LayerNorm | None = None,
        gated: bool = False,
        activation: Activation = Activation.SILU,
        use_bias: bool = True,
    ) -> Linear:
        if not self._adapts(names):
            return super().linear(
                *names, norm=norm, gated=gated, activation=activation, use_bias=use_bias
            )
        assert not isinstance(norm, LayerNorm)
        adapted = self._adapted(super().linear(*names, norm=norm, use_bias=use_bias), names, norm)
        if not gated:
            return adapted
        size = len(self._factors({}, names[0], 1)[1])
        gate = self.backend.elementwise(Elementwise(size, activation=activation, multiplies=True))

        def gated_unit(x: Tensor, residual: Tensor | None = None) -> Tensor:
            assert residual is None
            both = adapted(x)
            return gate(both[:, :size].contiguous(), both[:, size:].contiguous())

        return gated_unit

    def unrounded_linear(self, *names: str, norm: RMSNorm) -> Linear:
        base = super().unrounded_linear(*names, norm=norm)
        return self._adapted(base, names, norm) if self._adapts(names) else base

    def _adapts(self, names: Sequence[str]) -> bool:
        return any(f"{name}.weight" in adapter for adapter in self._adapters for name in names)

    def _adapted(self, base: Linear, names: Sequence[str], norm: RMSNorm | None) -> Linear:
        rank = max(len(down) for each in self._adapters for down, _ in each.values())
        experts = []
        for adapter in self._adapters:
            downs, ups = zip(*(self._factors(adapter, name, rank) for name in names), strict=True)
            down = self._make_unrounded(torch.cat(downs), norm=norm)
            experts.append(Expert(down, self._make_unrounded(torch.block_diag(*ups))))
        change, choices = self.backend.experts(None, experts), self.choices

        def adapted(x: Tensor, residual: Tensor | None = None) -> Tensor:
            return change(torch.cat([x, choices.column], 1), base(x, residual))

        return adapted

    def _factors(self, adapter: dict[str, Factors], module: str, rank: int) -> Factors:
        """Return this rank's part of a matrix's factors, padded with zeros to a LoRA rank."""
        name = f"{module}.weight"
        outputs, inputs = self._shapes[name]
        down, up = adapter.get(name) or (torch.zeros(0, inputs), torch.zeros(outputs, 0))
        down, up = (
            functional.pad(down, (0, 0, 0, rank - len(down))),
            functional.pad(up, (0, rank - len(down))),
        )
        part = self.weights.part_of(name) if isinstance(self.weights, ShardedWeights) else ()
        rows, columns = (*part, slice(None), slice(None))[:2]
        return down[:, columns], up[rows]
