"""The interface between the trainer and one kind of drafter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

import torch
from torch import Tensor

from conf.schema import TrainConfig
from serving.models.draft.drafter import DrafterSpec
from serving.models.target_head import TargetHead
from training.data.example import Example
from training.data.replay_buffer import ReplayBuffer
from training.evaluation import Evaluator

Tensors = Mapping[str, Tensor]


class DrafterTensors(NamedTuple):
    """A drafter in training."""

    trainable: Tensors  # in float32
    frozen: Tensors  # these take no gradients, and change only between rounds


class Recipe(ABC):
    """Initialises, trains, evaluates and exports one kind of drafter.

    Only `loss` runs on every worker. It and the evaluators run on the device, and all else stays
    on the host.
    """

    reads_features = True  # otherwise the drafter needs only tokens, and its loss only labels

    def __init__(self, drafter_spec: DrafterSpec, config: TrainConfig, device: str = "cpu") -> None:
        self.drafter_spec = drafter_spec
        self.config = self.adapt(config)
        self.given_config = config
        self.device = device
        self.target_head = TargetHead(drafter_spec.target)
        self.target_head_on_device = self.target_head.to(device)

    @staticmethod
    def adapt(config: TrainConfig) -> TrainConfig:
        """Return the settings that this kind trains with."""
        return config

    def on_device(self) -> AbstractContextManager[object]:
        """Return a context in which new tensors are made on the device."""
        return nullcontext() if self.device == "cpu" else torch.device(self.device)

    @abstractmethod
    def init_tensors(self, start: Tensors | None, replay: ReplayBuffer) -> DrafterTensors:
        """Make the tensors to train, from a version's weights or from scratch."""

    def refresh_frozen(self, frozen: Tensors, replay: ReplayBuffer) -> Tensors:
        """Fit the frozen tensors to the current traffic, before each round."""
        return frozen

    def batch(self, frozen: Tensors, replay: ReplayBuffer, positions: int) -> list[Example]:
        """Draw one rank's batch."""
        return replay.batch(positions)

    @abstractmethod
    def loss(self, trainable: Tensors, frozen: Tensors, examples: Sequence[Example]) -> Tensor:
        """Return the loss, summed over the examples' positions."""

    @abstractmethod
    def weights(self, trainable: Tensors, frozen: Tensors) -> dict[str, Tensor]:
        """Convert the tensors in training into the weights that a version holds."""

    def tune(
        self, candidate: dict[str, Tensor], replay: ReplayBuffer, throttle: Callable[[], None]
    ) -> Iterable[Example]:
        """Adjust a candidate in place on some held-out examples. Return the others, for the gate.

        Call `throttle` before each short piece of work.
        """
        return replay.held_out_examples(features=self.reads_features)

    @abstractmethod
    def evaluator(self, weights: Tensors | None) -> Evaluator:
        """Make the evaluator of these weights, or with None, of what drafts before any version."""

    @abstractmethod
    def export(self, weights: Tensors, folder: Path, topic_adapter: int | None) -> None:
        """Fill an empty folder with the files that other servers load."""


def build_recipe(drafter_spec: DrafterSpec, config: TrainConfig, device: str = "cpu") -> Recipe:
    """Build the recipe that conf/registry.py names for this kind of drafter."""
    return resolve_name(drafter_spec.kind.recipe)(drafter_spec, config, device)


def to_device(tensors: Tensors, device: str) -> dict[str, Tensor]:
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def cast_floats(tensors: Tensors, dtype: torch.dtype) -> dict[str, Tensor]:
    """Cast the floating-point tensors, and leave the integer ones as they are."""
    return {
        name: tensor.to(dtype) if tensor.is_floating_point() else tensor
        for name, tensor in tensors.items()
    }


def zero_loss(tensors: Tensors) -> Tensor:
    """Return a loss of 0 that still gives each of these tensors a gradient."""
    return torch.stack([tensor.sum() for tensor in tensors.values()]).sum() * 0
