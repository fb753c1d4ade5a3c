"""A small language model as the drafter, and what training may change in it.

A version holds only changes to the model's own checkpoint: whole tensors, or LoRA's two factors.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from serving.models.draft.shapes import Shapes, count_rows
from serving.models.spec import ModelSpec, Weights

UP, DOWN = ".up", ".down"  # after a matrix's name: it gains up @ down
ACCEPTANCE = "acceptance.weight"


def layer_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """What may be trained. The embeddings stay, or tokens missing from the traffic would fade."""
    return {name: tensor.shape for name, tensor in spec.all_layer_tensors().items()}


def change_shapes(spec: ModelSpec, rank: int) -> dict[str, tuple[int, ...]]:
    """Rank 0 changes the layers in full."""
    shapes = layer_shapes(spec)
    if rank:
        shapes = {
            name + factor: size
            for name, shape in shapes.items()
            if len(shape) == 2
            for factor, size in ((UP, (shape[0], rank)), (DOWN, (rank, shape[1])))
        }
    return shapes | {ACCEPTANCE: (spec.hidden_size + 2,)}


def expected_shapes(spec: ModelSpec, head: str, tensors: Mapping[str, Tensor]) -> Shapes:
    """Return the shapes that these tensors must have, given the sizes that they chose."""
    return change_shapes(spec, rank=count_rows(tensors, DOWN))


@dataclass(frozen=True)
class FineTunedWeights:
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
        return tensor.float().addmm(*(self.changes[name + part].float() for part in (UP, DOWN)))


def acceptance_logits(weight: Tensor, states: Tensor, probs: Tensor) -> Tensor:
    """The acceptance head: the log-odds that each drafted piece is right, from the last state and
    the model's own chance for the piece. With zero weights it is that chance."""
    odds = probs.logit(1e-4)[:, None]
    inputs = [torch.rms_norm(states, states.shape[1:]), odds, torch.ones_like(odds)]
    return odds[:, 0] + torch.cat(inputs, 1) @ weight.float()
