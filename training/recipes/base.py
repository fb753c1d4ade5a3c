"""What the trainer, the gate and the rollback need to know of one kind of drafter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from pkgutil import resolve_name

import torch
from torch import Tensor

from conf.schema import TrainConfig
from serving.models.draft.drafter import DrafterSpec
from serving.models.target_head import TargetHead
from training.data.replay_buffer import Example, ReplayBuffer

Tensors = Mapping[str, Tensor]
# For an example and a depth: the drafted tokens that would be accepted, summed over chains of that
# depth from every position.
AcceptanceEvaluator = Callable[[Example, int], int]


class Recipe(ABC):
    """A drafter in training is two sets of tensors: those `trained` by gradients, in float32, and
    those `fixed` for a round. Only `loss` runs on every worker. It and the replays run on the
    device, and all else stays on the host."""

    def __init__(self, drafter_spec: DrafterSpec, config: TrainConfig, device: str = "cpu") -> None:
        self.drafter_spec, self.config, self.device = drafter_spec, config, device
        self.target_head = TargetHead(drafter_spec.target)
        self.target_head_on_device = self.target_head.to(device)

    def on_device(self) -> AbstractContextManager[object]:
        """Within it, new tensors are made there."""
        return nullcontext() if self.device == "cpu" else torch.device(self.device)

    @abstractmethod
    def init_tensors(self, start: Tensors | None, replay: ReplayBuffer) -> tuple[Tensors, Tensors]:
        """The trained and the fixed tensors, from a version's weights or from nothing."""

    def refresh_frozen(self, fixed: Tensors, replay: ReplayBuffer) -> Tensors:
        """Before each round."""
        return fixed

    def batch(self, fixed: Tensors, replay: ReplayBuffer, positions: int) -> list[Example]:
        return replay.batch(positions)

    @abstractmethod
    def loss(self, trained: Tensors, fixed: Tensors, examples: Sequence[Example]) -> Tensor:
        """Summed over the positions."""

    @abstractmethod
    def weights(self, trained: Tensors, fixed: Tensors) -> dict[str, Tensor]:
        """As a version holds them."""

    def tune(
        self, candidate: dict[str, Tensor], replay: ReplayBuffer, pace: Callable[[], None]
    ) -> Iterable[Example]:
        """May adjust a candidate on some held-out examples. Returns the others, for the gate."""
        return replay.held_out_examples()

    @abstractmethod
    def evaluator(self, weights: Tensors | None) -> AcceptanceEvaluator:
        """None is what drafts before there is any version."""

    @abstractmethod
    def export(self, weights: Tensors, folder: Path, adapter: int | None) -> None:
        """Fills an empty folder with what other servers load."""


def build_recipe(drafter_spec: DrafterSpec, config: TrainConfig, device: str = "cpu") -> Recipe:
    """Build the recipe that conf/registry.py names for this kind of drafter."""
    return resolve_name(drafter_spec.kind.recipe)(drafter_spec, config, device)


def to_device(tensors: Tensors, device: str) -> dict[str, Tensor]:
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def as_stored(tensors: Tensors) -> dict[str, Tensor]:
    return {name: t.bfloat16() if t.is_floating_point() else t for name, t in tensors.items()}


def in_float32(tensors: Tensors) -> dict[str, Tensor]:
    return {name: t.float() if t.is_floating_point() else t for name, t in tensors.items()}


def zero_loss(tensors: Tensors) -> Tensor:
    """Return a loss of 0 that still gives each of these tensors a gradient."""
    return torch.stack([tensor.sum() for tensor in tensors.values()]).sum() * 0
