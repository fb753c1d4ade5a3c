"""Builds linear layers and norms from a checkpoint's named tensors."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from serving.distributed.group import RankGroup
from serving.distributed.sharding import shard_heads
from serving.layers.linear import RowParallelLinear
from serving.layers.norm import LayerNorm
from serving.ops.base import Activation, Backend, Linear, Lookup, RMSNorm
from serving.ops.quant.matrix import Matrix, QuantisedMatrix


class TensorSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def tensor(self, name: str) -> Tensor:
        """Read a tensor, dequantised if need be. A matrix is [outputs, inputs]."""

    def matrix(self, name: str) -> Matrix:
        """Read a matrix as it is stored, which may be quantised."""


class LayerFactory:
    """Builds one rank's layers. A name leaves out `.weight` and `.bias`.

    This is the only place where a decoder's matrices meet a back end, so a model family need not
    know how they are stored or quantised.
    """

    def __init__(
        self, weights: TensorSource, backend: Backend, group: RankGroup, int8: bool = False
    ) -> None:
        self.weights = weights
        self.backend = backend
        self.group = group
        self._make_linear = backend.linears(int8=int8)
        self._make_unrounded = backend.linears()
        self.read_quantised = False  # whether any layer so far came with quantised weights

    def parameter(self, name: str) -> Tensor:
        """Load `name.weight` to the device, in the checkpoint's own type."""
        return self.backend.load_weight(self.weights.tensor(f"{name}.weight"))

    def embedding(self, name: str, tied_output: Linear | None) -> Lookup:
        """Load an embedding, unless the output layer that it is tied to can serve as one."""
        tied = self.backend.tied_embedding(tied_output) if tied_output else None
        return tied or self.backend.embedding(self.weights.matrix(f"{name}.weight"))

    def rms_norm(self, name: str, eps: float) -> RMSNorm:
        return RMSNorm(self.parameter(name).float(), eps)

    def layer_norm(self, name: str, eps: float) -> LayerNorm:
        bias = self.backend.load_weight(self.weights.tensor(f"{name}.bias"))
        return LayerNorm(self.parameter(name).float(), bias.float(), eps)

    def linear(
        self,
        *names: str,
        norm: RMSNorm | LayerNorm | None = None,
        gated: bool = False,
        activation: Activation = Activation.SILU,
        use_bias: bool = True,
    ) -> Linear:
        """Build one layer from these projections, side by side, with `norm` applied to its input.

        With `use_bias`, it has a bias if the checkpoint does. A gated layer takes the gate and up
        projections.
        """
        if isinstance(norm, LayerNorm):  # back ends fuse only RMSNorm
            return norm.before(self.linear(*names, gated=gated, use_bias=use_bias))
        matrices = [self.weights.matrix(f"{name}.weight") for name in names]
        self.read_quantised |= any(isinstance(each, QuantisedMatrix) for each in matrices)
        bias = self._bias(names) if use_bias else None
        return self._make_linear(
            *matrices, bias=bias, norm=norm, gated=gated, activation=activation
        )

    def unrounded_linear(self, *names: str, norm: RMSNorm) -> Linear:
        """Build a small layer that decides much, such as a router. It is never quantised."""
        matrices = [self.weights.tensor(f"{name}.weight").float() for name in names]
        return self._make_unrounded(*matrices, bias=self._bias(names), norm=norm)

    def gated_mlp(self, block: str, norm: RMSNorm, activation: Activation) -> tuple[Linear, Linear]:
        """Build this rank's part of a gated MLP's two layers."""
        names = f"{block}.gate_proj", f"{block}.up_proj"
        gate_up = self.linear(*names, norm=norm, gated=True, activation=activation)
        return gate_up, self.linear(f"{block}.down_proj")

    def row_parallel_linear(self, name: str) -> Linear:
        """Build a layer whose inputs are divided among the ranks."""
        return self.summed(self.linear(name))

    def summed(self, shard: Linear) -> Linear:
        """Make a layer that adds up the results of every rank's shard."""
        return RowParallelLinear(shard, self.group) if self.group.size > 1 else shard

    def own_heads(self, heads: int, kv_heads: int) -> tuple[int, int]:
        """Count this rank's share of a layer's query heads and key-value heads."""
        own, own_kv = shard_heads(heads, kv_heads, self.group.size)[self.group.rank]
        return len(own), len(own_kv)

    def _bias(self, names: Sequence[str]) -> Tensor | None:
        if f"{names[0]}.bias" not in self.weights:
            return None
        return torch.cat([self.weights.tensor(f"{name}.bias") for name in names])
