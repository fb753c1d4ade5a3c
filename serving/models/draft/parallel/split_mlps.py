"""Splits a small model's MLPs over the ranks of a host, where an exchange costs microseconds.

They are three quarters of its weights. Its attention stays whole on each rank: it has too few
heads to divide evenly, and every rank's KV cache is then complete.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from serving.distributed.group import RankGroup
from serving.distributed.sharding import split
from serving.models.loader.checkpoint import dequantised, select_columns, select_rows
from serving.models.spec import ModelSpec, Weights
from serving.ops.quant.matrix import BLOCK, Matrix

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def can_split(weights: Weights, group: RankGroup) -> bool:
    has_bias = "model.layers.0.mlp.down_proj.bias" in weights
    return group.shares_memory and weights.spec.model_type in FAMILIES and not has_bias


def own_neurons(spec: ModelSpec, group: RankGroup) -> slice:
    span = split(spec.intermediate_size, group.size, BLOCK)[group.rank]
    return slice(span.start, span.stop)


@dataclass(frozen=True)
class MlpShard:
    """A model's weights, with only this rank's neurons in each MLP."""

    whole: Weights
    neurons: slice

    @property
    def spec(self) -> ModelSpec:
        return self.whole.spec

    def __contains__(self, name: str) -> bool:
        return name in self.whole

    def tensor(self, name: str) -> Tensor:
        return dequantised(self.matrix(name)) if ".mlp." in name else self.whole.tensor(name)

    def matrix(self, name: str) -> Matrix:
        matrix = self.whole.matrix(name)
        if ".mlp.down_proj." in name:
            return select_columns(matrix, (slice(None), self.neurons))
        if ".mlp." in name:
            return select_rows(matrix, torch.arange(self.neurons.start, self.neurons.stop))
        return matrix
