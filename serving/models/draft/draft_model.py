"""Applies a trained version's changes to the weights of a draft model.

A version holds only changes to the model's own checkpoint: whole tensors, or LoRA's two factors.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from serving.models.draft.shapes import Shapes, count_rows
from serving.models.spec import ModelSpec, Weights
from serving.ops.quant.matrix import Matrix

# The suffixes of a matrix's LoRA factors: it gains up @ down.
UP = ".up"
DOWN = ".down"
ACCEPTANCE = "acceptance.weight"


def layer_shapes(spec: ModelSpec) -> Shapes:
    """List the trainable tensors.

    The embeddings are frozen, or tokens that are missing from the traffic would be forgotten.
    """
    return {name: tensor.shape for name, tensor in spec.all_layer_tensors().items()}


def change_shapes(spec: ModelSpec, rank: int) -> Shapes:
    """List a version's tensors: LoRA factors of this rank, or whole layers if the rank is 0."""
    shapes = {} if rank else layer_shapes(spec)
    if rank:
        for name, shape in layer_shapes(spec).items():
            if len(shape) == 2:
                shapes[name + UP] = (shape[0], rank)
                shapes[name + DOWN] = (rank, shape[1])
    return shapes | {ACCEPTANCE: (spec.hidden_size + 2,)}


def expected_shapes(spec: ModelSpec, head: str, tensors: Mapping[str, Tensor]) -> Shapes:
    """Return the shapes that these tensors must have, given the sizes that they chose."""
    return change_shapes(spec, rank=count_rows(tensors, DOWN))


@dataclass(frozen=True)
class FineTunedWeights:
    """A checkpoint with a version's changes merged in as each tensor is read."""

    base: Weights
    changes: Mapping[str, Tensor]

    @property
    def spec(self) -> ModelSpec:
        return self.base.spec

    def __contains__(self, name: str) -> bool:
        return name in self.base

    def tensor(self, name: str) -> Tensor:
        if name in self.changes:
            return self.changes[name]
        tensor = self.base.tensor(name)
        if name + UP not in self.changes:
            return tensor
        up, down = self.changes[name + UP], self.changes[name + DOWN]
        return tensor.float().addmm(up.float(), down.float())

    def matrix(self, name: str) -> Matrix:
        changed = name in self.changes or name + UP in self.changes
        return self.tensor(name) if changed else self.base.matrix(name)


def acceptance_logits(weight: Tensor, states: Tensor, probs: Tensor) -> Tensor:
    """Run the acceptance head, which gives the log-odds that each drafted piece will be accepted.

    It reads the last hidden state and the draft model's own probability for the piece. With zero
    weights, it gives that probability.
    """
    log_odds = probs.logit(1e-4)[:, None]
    inputs = [torch.rms_norm(states, states.shape[1:]), log_odds, torch.ones_like(log_odds)]
    return log_odds[:, 0] + torch.cat(inputs, 1) @ weight.float()
