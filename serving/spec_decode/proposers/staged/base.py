"""Runs a draft model on the other proposers' trees, where and for as long as that pays.

A pass of the model costs little more for a few tokens than for one. So each pass covers the nodes
of any depth at which an answer is worth its row, and the tree is then grown again with the answers.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from heapq import nlargest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from serving.core.batch import ForwardBatch, Segment
from serving.core.noise import SamplingNoise
from serving.core.sequence import SequenceState
from serving.core.tree import Branch
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.cost_model import Work
from serving.spec_decode.drafter_cost import PassCost
from serving.spec_decode.proposer import OpenNode, Proposal, StagedAnswers, StagedProposer
from serving.spec_decode.proposers.staged.selection import select_nodes
from serving.spec_decode.proposers.top_tokens import winning_chances

VOTES = 8  # against 1 for each other proposer, before calibration
# Its cost may have been overestimated. So after this many steps without a pass, times the number
# of sequences, it runs for one of them in any case.
RETIMING_STEPS = 16


class Rows(NamedTuple):
    """One sequence's part of a pass."""

    tokens: list[int]
    segment: Segment
    branches: list[Branch]  # of its last rows, whose logits are needed


class StagedModelProposer(StagedProposer):
    """Continues any node, whichever proposer it came from."""

    # The accepted tokens that an answer adds, at a node that is sure to be reached and where the
    # others are sure to be wrong. It is net of what those tokens' rows cost the target.
    answer_value: float
    # By which its logits have been multiplied, as its likeliest token is accepted more often than
    # that token's probability says.
    logit_gain: float
    reads_accepted_tokens: bool  # whether it must run each one some time, for its own KV cache

    def __init__(self, ctx: ProposerContext, pass_cost: PassCost) -> None:
        self.pass_cost = pass_cost
        self._ctx = ctx
        self._steps_without_pass = 0
        self._passes_left = 0  # in this step
        self._can_run: dict[SequenceState, bool] = {}  # for those that this step has prepared

    @abstractmethod
    def load(self) -> Callable[[], None]:
        """Round the weights that it starts with, which takes seconds. Safe during steps.

        Return a function that has it draft with them, to be called between two steps.
        """

    def begin_step(self, mode: int) -> None:
        self._can_run.clear()
        self._passes_left = self._ctx.config.model_depth
        self._steps_without_pass += 1

    def answer(
        self, open_nodes: Mapping[SequenceState, Sequence[OpenNode]], floor: float
    ) -> StagedAnswers:
        """Make a pass, if it is expected to gain more tokens than its time would otherwise."""
        if not self._passes_left:
            return {}
        rate = self.speed_up.value * self.plain_rate
        selections = {
            seq: select_nodes(
                nodes,
                value=self.answer_value,
                row_cost=rate * self.pass_cost.per_row,
                floor=floor,
                accepted_rows_are_free=self.reads_accepted_tokens,
            )
            for seq, nodes in open_nodes.items()
            if self._can_run.get(seq, True)
        }
        profit = sum(selection.profit for selection in selections.values())
        if profit < rate * self.pass_cost.fixed or not self._can_pay(len(open_nodes), rate, floor):
            if self._steps_without_pass < RETIMING_STEPS * len(open_nodes):
                return {}
            selections = dict(nlargest(1, selections.items(), key=lambda item: item[1].profit))
        chosen = {}
        for seq, selection in selections.items():
            if selection.branches and seq not in self._can_run:
                self._can_run[seq] = self._prepare_sequence(seq)
            if selection.branches and self._can_run[seq]:
                chosen[seq] = selection.branches
        return self._run(chosen)

    def release(self, seq: SequenceState) -> None:
        self._can_run.pop(seq, None)

    def _can_pay(self, sequences: int, rate: float, floor: float) -> bool:
        """Tell whether answers at the roots would pay for themselves, were all others wrong there.

        Under load they do not, and then the model is better left without a KV cache to keep up.
        """
        time = self.pass_cost.fixed / sequences + self.pass_cost.per_row * self._rows_per_token()
        return self.answer_value * (1 - floor) > rate * time

    def _rows_per_token(self) -> float:
        """Return the least rows that it runs for each token of a reply that it drafts for."""
        return 1

    @abstractmethod
    def _prepare_sequence(self, seq: SequenceState) -> bool:
        """Get a sequence ready for its first pass of this step. Tell whether it can be run."""

    @abstractmethod
    def _lay_out(self, seq: SequenceState, branches: Sequence[Branch]) -> Rows | None:
        """Give KV cache slots to as many of these nodes as there is room for."""

    @abstractmethod
    def _forward(self, batch: ForwardBatch, seqs: Sequence[SequenceState]) -> NDArray[np.float32]:
        """Return the logits of a pass that has a segment for each of these sequences."""

    def _run(self, chosen: Mapping[SequenceState, Sequence[Branch]]) -> StagedAnswers:
        started_at = self._ctx.clock()
        tokens: list[int] = []
        segments = {}
        answered: dict[int, tuple[SequenceState, Branch]] = {}  # by row
        for seq, branches in chosen.items():
            if rows := self._lay_out(seq, branches):
                tokens += rows.tokens
                segments[seq] = rows.segment
                for row, branch in enumerate(rows.branches, len(tokens) - len(rows.branches)):
                    answered[row] = seq, branch
        if not tokens:
            return {}
        batch = ForwardBatch(tokens, list(segments.values()), list(answered))
        logits = self._forward(batch, list(segments))
        answers = {}
        for (seq, branch), scores in zip(answered.values(), logits, strict=True):
            position = len(seq.tokens) + len(branch)
            # The noise must grow with the logits. The calibrator adds it once more.
            temperature = (self.logit_gain - 1) * seq.sampling.temperature
            noise = SamplingNoise(temperature, seq.sampling.seed, position)
            answers[seq, branch] = Proposal(winning_chances(scores, noise), votes=VOTES)
        self._record_pass(len(tokens), self._ctx.clock() - started_at)
        return answers

    def _record_pass(self, rows: int, seconds: float) -> None:
        self._passes_left -= 1
        self._steps_without_pass = 0
        self.pass_cost.add(rows, seconds / self._ctx.costs.seconds(Work(1)))
