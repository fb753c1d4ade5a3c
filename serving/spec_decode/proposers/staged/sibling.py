"""Drafts with a sibling, which has a KV cache of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from serving.core.batch import PAGE_SIZE, ForwardBatch, Segment
from serving.core.sequence import SequenceState
from serving.core.tree import Branch
from serving.kv_cache.block_manager import BlockManager
from serving.models.draft.drafter import DrafterWeights
from serving.models.draft.sibling.finding import SIBLING_BITS
from serving.models.draft.sibling.model import LOGIT_GAIN, SiblingBuilder, SiblingModel
from serving.models.spec import ModelSpec
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.cost_model import Work
from serving.spec_decode.drafter_cost import PassCost
from serving.spec_decode.proposer import TrainedProposer
from serving.spec_decode.proposers.staged.base import Rows, StagedModelProposer
from serving.spec_decode.proposers.staged.sibling_cache import SiblingSequence

MAX_PAGES = 1024
DRAFT_SLOTS = 48  # for one sequence in one step
PREFILL_TOKENS = 256  # for the whole batch in one step

# It reads only the end of a prompt. The rest gains little, as the suffix index copies from it.
PROMPT_WINDOWS = (64, 128, 256, 512, 1024)  # tokens
PROMPT_SHARE = 0.03  # of a usual reply's time in plain decoding, which reading the prompt may take


def sibling_bytes(spec: ModelSpec) -> int:
    """Estimate a sibling's memory during a swap, when there are two of its layers and KV cache."""
    layers = int(spec.active_weights() * SIBLING_BITS / 8)
    version = layers + 2 * spec.kv_size() * MAX_PAGES * PAGE_SIZE
    return 2 * version + 2 * spec.vocab_size * spec.hidden_size * (1 if spec.tied else 2)


@dataclass(frozen=True)
class LoadedSibling:
    model: SiblingModel
    block_manager: BlockManager


class SiblingProposer(StagedModelProposer, TrainedProposer[LoadedSibling | None]):
    """It drafts before any training."""

    name = "sibling"
    answer_value = 0.8
    logit_gain = LOGIT_GAIN
    reads_accepted_tokens = True

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx, PassCost(fixed=0.16, per_row=0.015))
        self._drafter_spec = ctx.drafter_spec.kinds[0]
        small = self._drafter_spec.small
        assert small is not None
        self._small = small
        self._pages = min(ctx.cache.block_manager.size * 5 // 4, MAX_PAGES)
        self._context = min(small.spec.context, self._pages * PAGE_SIZE)
        self._seqs: dict[SequenceState, SiblingSequence] = {}
        self._loaded: LoadedSibling | None = None
        self._prefill_left = 0  # tokens, in this step

    @cached_property
    def _builder(self) -> SiblingBuilder:
        target = self._ctx.target
        return SiblingBuilder(self._small, target.backend, target.spec.vocab_size, target.executor)

    @property
    def ready(self) -> bool:
        return self._loaded is not None

    def load(self) -> Callable[[], None]:
        return partial(self.swap, self.prepare(None), None)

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
        super().begin_step(mode)
        self._prefill_left = PREFILL_TOKENS

    def release(self, seq: SequenceState) -> None:
        super().release(seq)
        own = self._seqs.pop(seq, None)
        if own and self._loaded:
            self._loaded.block_manager.release(own)

    def erase(self, tenant: str) -> None:
        if self._loaded:
            self._loaded.block_manager.forget_prefixes()

    def _rows_per_token(self) -> float:
        return 1 + PROMPT_WINDOWS[0] / self.prefill_cost.reply_tokens

    def _prepare_sequence(self, seq: SequenceState) -> bool:
        """Bring the KV cache up to date, as far as the step's share of prefill allows."""
        loaded = self._loaded
        assert loaded is not None
        own = self._advance(loaded, seq)
        if own is None:
            return False
        started_at = self._ctx.clock()
        if own.missing > PAGE_SIZE and self._prefill_left:
            tokens, segment = own.prefill(min(own.missing - 1, self._prefill_left))
            loaded.model.forward(ForwardBatch(tokens, [segment], ()))
            self._prefill_left -= len(tokens)
        self.prefill_cost.add(seq, self._ctx.clock() - started_at)
        loaded.block_manager.publish(own)
        return own.missing <= PAGE_SIZE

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

    def _lay_out(self, seq: SequenceState, branches: Sequence[Branch]) -> Rows | None:
        """Put the text that the KV cache still lacks first. It ends with the root."""
        own = self._seqs[seq]
        root: list[Branch] = [()] if own.missing else []
        fitting = [branch for branch in branches if branch][: DRAFT_SLOTS - own.draft_tokens]
        return Rows(*own.draft(fitting), root + fitting) if root or fitting else None

    def _forward(self, batch: ForwardBatch, seqs: Sequence[SequenceState]) -> NDArray[np.float32]:
        assert self._loaded is not None
        return self._loaded.model.forward(batch)

    def _record_pass(self, rows: int, seconds: float) -> None:
        super()._record_pass(rows, seconds)
        self.time_pass(seconds, self._ctx.costs.seconds(Work(rows)))
