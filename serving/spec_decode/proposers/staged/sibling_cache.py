"""Keeps track of which of a sequence's tokens and draft tokens are in a sibling's KV cache."""

import math
from collections.abc import Hashable

from serving.core.batch import Segment, slots_of
from serving.core.sequence import SequenceState
from serving.core.tree import Branch
from serving.spec_decode.proposers.draft_slots import DraftLayout


class SiblingSequence:
    """One sequence in the sibling's KV cache: its text, and after that one step's draft tree."""

    def __init__(self, seq: SequenceState, window: int) -> None:
        """It starts with at most the last `window` tokens."""
        self.request = seq.request
        stride = max(window // 4, 1)  # so that prompts of similar lengths can share pages
        self._skipped = math.ceil(max(len(seq.tokens) - window, 0) / stride) * stride
        self.tokens = seq.tokens[self._skipped :]
        self.pages: list[int] = []
        self.prefix: list[Hashable] = []
        self.computed = 0
        self._draft = DraftLayout(self.pages, len(self.tokens))

    @property
    def missing(self) -> int:
        """The number of the text's tokens that have yet to be run."""
        return len(self.tokens) - self.computed

    @property
    def draft_tokens(self) -> int:
        return len(self._draft.parents)

    def advance(self, seq: SequenceState) -> list[tuple[int, int]]:
        """Start a step: take the sequence's new tokens, and keep those that had been drafted.

        Return the (from, to) slots by which those must move to join the text.
        """
        new = tuple(seq.tokens[self._skipped + len(self.tokens) :])
        kept = []
        for length in range(1, len(new)):  # the newest is run in any case, for its logits
            if new[:length] not in self._draft.indices:
                break
            kept.append(self._draft.indices[new[:length]])
        old_slots = slots_of(self.pages, kept)
        new_slots = slots_of(self.pages, range(self.computed, self.computed + len(kept)))
        self.computed = min(self.computed + len(kept), len(self.tokens) + len(new) - 1)
        self.tokens += new
        self._draft = DraftLayout(self.pages, len(self.tokens))
        return [(old, new) for old, new in zip(old_slots, new_slots, strict=True) if old != new]

    def prefill(self, count: int) -> tuple[list[int], Segment]:
        """Lay out the next `count` missing tokens for a pass."""
        start = self.computed
        self.computed += count
        return self.tokens[start : self.computed], Segment(self.pages, start, count, self.computed)

    def draft(self, branches: list[Branch]) -> tuple[list[int], Segment]:
        """Lay out all the missing text for a pass, and then these branches' last tokens.

        Each branch's parent must be the root, in the cache, or earlier in the list.
        """
        tokens = self.tokens[self.computed :]
        self.computed = len(self.tokens)
        for branch in branches:
            self._draft.add(branch)
            tokens.append(branch[-1])
        return tokens, self._draft.segment(len(tokens))
