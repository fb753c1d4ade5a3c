"""The interface of a proposer of draft tokens. Nothing that a proposer does can change the text."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar

from torch import Tensor

from serving.core.sequence import SequenceState
from serving.core.tree import Branch, Node, Tree
from serving.models.draft.drafter import DrafterWeights
from serving.sampling.base import SamplerOutput
from serving.spec_decode.drafter_cost import PrefillCost, SpeedUp

Prepared = TypeVar("Prepared")

MAX_CHILDREN = 4  # the most tokens that a trained proposer offers after a node
MIN_PROB = 0.002  # and the least probability of any of them
TIMING_RATE = 0.02


@dataclass(frozen=True, slots=True)
class Proposal:
    """The tokens that one proposer expects after one node."""

    probs: dict[int, float]  # of a few tokens, summing to at most 1
    grade: int = 0  # a category of evidence, such as a match's length, for the calibrator
    state: Tensor | None = field(default=None, compare=False)  # of the network that gave it
    votes: int = 1  # its weight in the mean of all proposals, which the calibrator corrects


# A node at which a staged proposer has not answered: its branch, its weight, and the calibrated
# chance that the other proposers' best token after it is wrong.
OpenNode = tuple[Branch, float, float]
StagedAnswers = dict[tuple[SequenceState, Branch], Proposal]


class Proposer(ABC):
    """Only `propose` is required. In a step, the hooks are called in the order given here."""

    name: str  # as in metrics, the tuner's arms and the saved state
    cost = 0  # a rank: cheaper proposers are asked first, and the tuner tries them alone
    max_depth: float = math.inf  # of its tokens; the default policy does not ask it for deeper ones
    scratch_slots = 0  # KV cache slots that it needs past a sequence's newest token
    modes: tuple[int, ...] = (1,)  # its ways of drafting, each an arm of the tuner; the usual first
    observes_late = False  # on a GPU, whether `observe` may wait until the next pass is under way

    @property
    def ready(self) -> bool:
        """Whether it can propose. A trained head cannot until it has weights."""
        return True

    def begin_step(self, mode: int) -> None:  # noqa: B027
        """Prepare to draft in one of its `modes`, which the tuner has chosen."""

    def select(self, nodes: Sequence[Node], uncertainty: Callable[[Node], float]) -> Sequence[Node]:
        """Choose which nodes of one depth are worth a proposal, under the default policy.

        `uncertainty` is the calibrated chance that the cheaper proposers' best token after the
        node is wrong.
        """
        return nodes

    @abstractmethod
    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        """Propose tokens to follow each node, for a whole batch.

        A step's first call has only roots. After that, a parent comes before its children.
        """

    def anticipate(  # noqa: B027
        self, first_rows: Mapping[Tree, int], drawn: Tensor, features: Tensor
    ) -> None:
        """On a GPU, queue the next step's drafting, so that one wait for the device serves both.

        `drawn` is the token sampled after each row, and `features` are the rows' own. Each tree's
        rows start at its entry in `first_rows`.
        """

    def follow(self, tree: Tree, sampled: SamplerOutput) -> None:  # noqa: B027
        """Use the target's output on a tree, for the benefit of that sequence alone."""

    def observe(self, tree: Tree, sampled: SamplerOutput) -> None:  # noqa: B027
        """Learn from the target's output on a tree whose request allows learning."""

    def learn(self, seq: SequenceState) -> None:  # noqa: B027
        """Learn from the finished reply to a request that allows it."""

    def release(self, seq: SequenceState) -> None:  # noqa: B027
        """Free what is held for a sequence that has ended or been preempted."""

    def erase(self, tenant: str) -> None:  # noqa: B027
        """Drop all that has been learned from a tenant."""

    def expire(self, before: float) -> None:  # noqa: B027
        """Drop the replies that ended before this Unix time."""

    def state(self) -> Any:
        """Return what it has learned, in JSON's types, to be saved. None saves nothing."""
        return None

    def restore(self, state: Any) -> None:  # noqa: B027
        """Load what `state` returned in an earlier process."""


class StagedProposer(Proposer):
    """Answers for nodes of many depths at once, under the default policy.

    That grows the trees, calls `answer`, and grows them again with all the step's answers, until
    there are no more. A trained head is asked only the first time.
    """

    # The tokens that plain decoding would give all requests, waiting ones too, in the time of the
    # target's pass of one row. It is set for each step.
    plain_rate = 1.0

    @cached_property
    def speed_up(self) -> SpeedUp:
        """Of the recent steps in which it could draft."""
        return SpeedUp()

    @abstractmethod
    def answer(
        self, open_nodes: Mapping[SequenceState, Sequence[OpenNode]], floor: float
    ) -> StagedAnswers:
        """Propose tokens after some of these nodes, or after none, which ends the step's drafting.

        Each tree's nodes come parents first. `floor` is as for `Policy.grow`.
        """

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        return [None] * len(nodes)


class TrainedProposer(Proposer, Generic[Prepared]):
    """A proposer whose weights come from the trainer."""

    cost = 2
    version: int | None = None
    passes = 0
    relative_cost: float | None = None  # of one of its passes, in the target's; None until timed

    @cached_property
    def prefill_cost(self) -> PrefillCost:
        """Where a proposer that reads the prompt itself records the time that this takes."""
        return PrefillCost()

    def time_pass(self, seconds: float, target_seconds: float) -> None:
        """Record a pass's time, beside the modelled time of the target's on as many tokens."""
        self.passes += 1
        cost = seconds / target_seconds
        mean = self.relative_cost or cost
        # A pass that lost its core says nothing, so it is clipped, or if first, soon forgotten.
        rate = TIMING_RATE if cost > mean / 2 else 0.5
        self.relative_cost = mean + rate * (min(cost, 2 * mean) - mean)

    @abstractmethod
    def prepare(self, drafter: DrafterWeights | None) -> Prepared:
        """Check and pack a version, or None for no version. Safe on any thread, during steps."""

    @abstractmethod
    def swap(self, prepared: Prepared, version: int | None) -> None:
        """Start drafting with what `prepare` returned. Call it between two steps."""
