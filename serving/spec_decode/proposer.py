"""What a source of drafts must do. Nothing that it does can change the text."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from torch import Tensor

from serving.core.noise import gumbel, noise_key
from serving.core.sequence import SequenceState
from serving.core.tree import Node, Tree
from serving.models.draft.drafter import DrafterWeights
from serving.sampling.base import SamplerOutput

Prepared = TypeVar("Prepared")

CHILDREN = 4  # the most tokens that a learned source offers after a node


@dataclass(frozen=True, slots=True)
class Proposal:
    probs: dict[int, float]  # of a few tokens, summing to at most 1
    grade: int = 0  # the kind of evidence, such as a match's length; calibrated apart
    state: Tensor | None = field(default=None, compare=False)  # of a network that gave it


def favourites(node: Node, probs: dict[int, float], count: int) -> dict[int, float]:
    """The tokens that the target would rank first after a node, if these were its own chances."""
    ranks, sampling = probs, node.seq.sampling
    if len(probs) <= count:
        return probs
    if temperature := sampling.temperature:
        key = noise_key(sampling.seed, node.next_position)
        ranks = {t: math.log(prob) + gumbel(key, t) * temperature for t, prob in probs.items()}
    return {token: probs[token] for token in sorted(ranks, key=ranks.__getitem__)[-count:]}


class Proposer(ABC):
    name: str
    cost = 0  # a rank: the tuner also tries drafting without the dearer sources
    scratch_slots = 0  # cache slots that it needs past a job's newest token
    replays = True  # it reads nothing of the target but the features and tokens of the true text
    modes: tuple[int, ...] = (1,)  # its ways of drafting, each an arm of the tuner; the usual first
    mode = 1  # the one for this step

    @property
    def ready(self) -> bool:
        return True

    @property
    def remembers(self) -> bool:
        """Whether it learns from replies or passes by itself."""
        return (type(self).learn, type(self).observe) != (Proposer.learn, Proposer.observe)

    @abstractmethod
    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        """What may follow each node. A step first asks for roots alone, and then parents first."""

    def release(self, seq: SequenceState) -> None:  # noqa: B027
        """The job has ended, or lost its pages."""

    def anticipate(  # noqa: B027
        self, first_rows: Mapping[Tree, int], drawn: Tensor, features: Tensor
    ) -> None:
        """On a device, queues the next step's drafting, so that one wait serves both.

        Each tree's rows start at its given row of `drawn`, the token after each, and `features`.
        """

    def follow(self, tree: Tree, sampled: SamplerOutput) -> None:  # noqa: B027
        """The target has scored the tree. Only that job may gain from it."""

    def observe(self, tree: Tree, sampled: SamplerOutput) -> None:  # noqa: B027
        """The target has scored the tree, whose job allows learning."""

    def learn(self, seq: SequenceState) -> None:  # noqa: B027
        """The job has ended, and allows learning from its reply."""

    def erase(self, tenant: str) -> None:  # noqa: B027
        """Drops all that it has learned from a tenant."""

    def expire(self, before: float) -> None:  # noqa: B027
        """Drops the replies that ended before this time."""

    def state(self) -> Any:
        """What it has learned by itself, as JSON's types, or None."""
        return None

    def restore(self, state: Any) -> None:  # noqa: B027
        """Takes what `state` gave in an earlier process."""


class TrainedProposer(Proposer, Generic[Prepared]):
    """One whose weights come from the trainer."""

    cost = 2
    version: int | None = None

    @abstractmethod
    def prepare(self, drafter: DrafterWeights | None) -> Prepared:
        """Checks and packs a version, or the lack of one. Safe on any thread, while steps go on."""

    @abstractmethod
    def swap(self, prepared: Prepared, version: int | None) -> None:
        """Between two steps."""
