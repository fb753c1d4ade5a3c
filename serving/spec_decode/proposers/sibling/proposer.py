"""Runs the sibling on the other proposers' draft trees (staged speculative decoding).

A pass of the sibling costs little more for a few tokens than for one. So each pass covers the nodes
of any depth at which an answer is worth its row, and the tree is then grown again with the answers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from serving.core.batch import PAGE_SIZE, ForwardBatch, Segment
from serving.core.noise import SamplingNoise
from serving.core.sequence import SequenceState
from serving.core.tree import Branch
from serving.kv_cache.block_manager import BlockManager
from serving.models.draft.drafter import DrafterWeights
from serving.models.draft.sibling.model import SiblingBuilder, SiblingModel
from serving.models.spec import ModelSpec
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.cost_model import Work
from serving.spec_decode.drafter_cost import PassCost
from serving.spec_decode.proposer import (
    OpenNode,
    Proposal,
    StagedAnswers,
    StagedProposer,
    TrainedProposer,
)
from serving.spec_decode.proposers.sibling.cache import SiblingSequence
from serving.spec_decode.proposers.sibling.selection import select_nodes
from serving.spec_decode.proposers.top_tokens import TopTokens

MAX_PAGES = 1024
DRAFT_SLOTS = 48  # for one sequence in one step
PREFILL_TOKENS = 256  # for the whole batch in one step
VOTES = 8  # against 1 for each other proposer, before calibration
RETIMING_STEPS = 16  # after which it runs in any case, as its cost may have been overestimated

# It reads only the end of a prompt. The rest gains little, as the suffix index copies from it.
PROMPT_WINDOWS = (64, 128, 256, 512, 1024)  # tokens
PROMPT_SHARE = 0.03  # of a usual reply's time in plain decoding, which reading the prompt may take


def sibling_bytes(spec: ModelSpec) -> int:
    """Estimate a sibling's memory during a swap, when there are two of its layers and KV cache."""
    version = spec.active_weights() * 11 // 16 + 2 * spec.kv_size() * MAX_PAGES * PAGE_SIZE
    return 2 * version + 2 * spec.vocab_size * spec.hidden_size * (1 if spec.tied else 2)


@dataclass(frozen=True)
class LoadedSibling:
    model: SiblingModel
    block_manager: BlockManager


class SiblingProposer(StagedProposer, TrainedProposer[LoadedSibling | None]):
    """Continues any node, whichever proposer it came from. It drafts before any training."""

    name = "sibling"

    def __init__(self, ctx: ProposerContext) -> None:
        self.pass_cost = PassCost()
        self._ctx = ctx
        self._drafter_spec = ctx.drafter_spec.kinds[0]
        small = self._drafter_spec.small
        assert small is not None
        self._small = small
        self._pages = min(ctx.cache.block_manager.size * 5 // 4, MAX_PAGES)
        self._context = min(small.spec.context, self._pages * PAGE_SIZE)
        self._top_tokens = TopTokens(ctx.config)
        self._seqs: dict[SequenceState, SiblingSequence] = {}
        self._steps_without_pass = 0
        self._loaded: LoadedSibling | None = None
        # Of this step:
        self._can_run: dict[SequenceState, bool] = {}  # for each that has been brought up to date
        self._passes_left = 0
        self._prefill_left = 0  # tokens

    @cached_property
    def _builder(self) -> SiblingBuilder:
        target = self._ctx.target
        return SiblingBuilder(self._small, target.backend, target.spec.vocab_size, target.executor)

    @property
    def ready(self) -> bool:
        return self._loaded is not None

    def prepare(self, drafter: DrafterWeights | None) -> LoadedSibling:
        changes = self._drafter_spec.open(drafter) if drafter else {}
        model = self._builder.build(changes, self._pages, self._context)
        if self._ctx.target.backend.device.type == "cuda":  # the first pass captures its graphs
            model.forward(ForwardBatch([0], [Segment([0], 0, 1, 1)], [0]))
        shares_prefixes = self._ctx.cache.block_manager.shares_prefixes
        return LoadedSibling(model, BlockManager(self._pages, shares_prefixes))

    def swap(self, prepared: LoadedSibling | None, version: int | None) -> None:
        self._loaded, self.version = prepared, version
        self._seqs.clear()

    def begin_step(self, mode: int) -> None:
        self._can_run.clear()
        self._passes_left = self._ctx.config.model_depth
        self._prefill_left = PREFILL_TOKENS
        self._steps_without_pass += 1

    def answer(
        self, open_nodes: Mapping[SequenceState, Sequence[OpenNode]], floor: float
    ) -> StagedAnswers:
        """Make a pass, if it is expected to gain more tokens than its time would otherwise."""
        if not self._passes_left:
            return {}
        costs, batch = self._ctx.costs, len(open_nodes)
        # The tokens that the whole batch gets in the time of the target's pass of one row.
        rate = self.speed_up.value * batch * costs.seconds(Work(1)) / costs.seconds(Work(batch))
        row_cost = rate * self.pass_cost.per_row
        selections = {
            seq: select_nodes(nodes, row_cost, floor)
            for seq, nodes in open_nodes.items()
            if self._can_run.get(seq, True)
        }
        profit = sum(selection.profit for selection in selections.values())
        if profit < rate * self.pass_cost.fixed and self._steps_without_pass < RETIMING_STEPS:
            return {}
        return self._run(
            {
                seq: selection.branches
                for seq, selection in selections.items()
                if selection.branches and self._catch_up(seq)
            }
        )

    def release(self, seq: SequenceState) -> None:
        self._can_run.pop(seq, None)
        own = self._seqs.pop(seq, None)
        if own and self._loaded:
            self._loaded.block_manager.release(own)

    def erase(self, tenant: str) -> None:
        if self._loaded:
            self._loaded.block_manager.forget_prefixes()

    def _catch_up(self, seq: SequenceState) -> bool:
        """Prefill a sequence as far as the step's share allows. Tell whether it can now be run."""
        if seq in self._can_run:
            return self._can_run[seq]
        loaded = self._loaded
        assert loaded is not None
        own = self._advance(loaded, seq)
        if own:
            started_at = self._ctx.clock()
            if own.missing > PAGE_SIZE and self._prefill_left:
                tokens, segment = own.prefill(min(own.missing - 1, self._prefill_left))
                loaded.model.forward(ForwardBatch(tokens, [segment], ()))
                self._prefill_left -= len(tokens)
            self.prefill_cost.add(seq, self._ctx.clock() - started_at)
            loaded.block_manager.publish(own)
        self._can_run[seq] = own is not None and own.missing <= PAGE_SIZE
        return self._can_run[seq]

    def _advance(self, loaded: LoadedSibling, seq: SequenceState) -> SiblingSequence | None:
        """Give a sequence its new tokens and room for a draft. Return None if there is none."""
        own = self._seqs.get(seq)
        if own and (moves := own.advance(seq)):
            loaded.model.move(moves)
        if own is None or len(own.tokens) + DRAFT_SLOTS > self._context:
            self.release(seq)
            own = self._seqs[seq] = SiblingSequence(seq, self._prompt_window(seq))
            loaded.block_manager.reuse_prefix(own)
        if not loaded.block_manager.reserve(own, len(own.tokens) + DRAFT_SLOTS):
            self.release(seq)
            return None
        return own

    def _prompt_window(self, seq: SequenceState) -> int:
        """Choose how many of a sequence's last tokens to read: as many as are cheap."""
        budget = PROMPT_SHARE * self.prefill_cost.reply_tokens
        cheap = [size for size in PROMPT_WINDOWS if size * self.pass_cost.per_row <= budget]
        window = max(cheap, default=PROMPT_WINDOWS[0])
        # A prefix that the target had cached is a common one, so it is read once for many requests.
        if len(seq.tokens) <= min(seq.cached_tokens + window, PROMPT_WINDOWS[-1]):
            window = PROMPT_WINDOWS[-1]
        return min(window, self._context // 2)

    def _run(self, chosen: Mapping[SequenceState, Sequence[Branch]]) -> StagedAnswers:
        """Make one pass over these nodes, and over the text that the KV cache still lacks."""
        assert self._loaded is not None
        started_at = self._ctx.clock()
        tokens: list[int] = []
        segments = []
        answered: dict[int, tuple[SequenceState, Branch]] = {}  # by row
        for seq, wanted in chosen.items():
            own = self._seqs[seq]
            root: list[Branch] = [()] if own.missing else []
            branches = [branch for branch in wanted if branch][: DRAFT_SLOTS - own.draft_tokens]
            if not (root or branches):
                continue
            new_tokens, segment = own.draft(branches)
            tokens += new_tokens
            segments.append(segment)
            first_row = len(tokens) - len(root) - len(branches)
            for row, branch in enumerate(root + branches, first_row):
                answered[row] = seq, branch
        if not tokens:
            return {}
        logits = self._loaded.model.forward(ForwardBatch(tokens, segments, list(answered)))
        answers = {}
        for (seq, branch), row in zip(answered.values(), logits, strict=True):
            position = len(seq.tokens) + len(branch)
            noise = SamplingNoise(seq.sampling.temperature, seq.sampling.seed, position)
            answers[seq, branch] = Proposal(self._top_tokens.probs(row, noise), votes=VOTES)

        self._passes_left -= 1
        self._steps_without_pass = 0
        seconds, plain_seconds = self._ctx.clock() - started_at, self._ctx.costs.seconds(Work(1))
        self.pass_cost.add(len(tokens), seconds / plain_seconds)
        self.time_pass(seconds, self._ctx.costs.seconds(Work(len(tokens))))
        return answers
