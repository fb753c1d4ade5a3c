"""Retrieval from files that the user gives."""

import random

from serving.core.sequence import SequenceState
from serving.spec_decode.baselines.retrieval.base import Continuations, RetrievalProposer
from serving.spec_decode.baselines.retrieval.suffix_array import SuffixArray
from serving.spec_decode.context import ProposerContext

MOST, LENGTH = 64, 10  # continuations from one corpus, and tokens in each


class RestProposer(RetrievalProposer):
    """REST: what followed the longest match, by how often."""

    name = "corpus"

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._corpora = list(map(SuffixArray, ctx.corpora))

    def continuations(self, seq: SequenceState) -> Continuations:
        found = [corpus.match(seq.tokens, MOST, LENGTH) for corpus in self._corpora]
        longest = max((length for length, _ in found), default=0)
        return [(tokens, 1) for length, each in found if length == longest for tokens in each]


class CodeSwiftProposer(RestProposer):
    """CodeSwift: every corpus has an equal say, so a project is not drowned by a general one. It
    skips half of the searches at the start of a line, and those that have failed before."""

    name = "code"
    SKIPPED = 0.5

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._random, self._missing = random.Random(0), dict[SequenceState, set[int]]()

    def continuations(self, seq: SequenceState) -> Continuations:
        missing = self._missing.setdefault(seq, set())
        _, newline, indent = self.ctx.decode(seq.tokens[-3:]).rpartition("\n")
        starting = newline and not indent.strip()
        if seq.tokens[-1] in missing or (starting and self._random.random() < self.SKIPPED):
            return []
        found = [corpus.match(seq.tokens, MOST, LENGTH)[1] for corpus in self._corpora]
        if not any(found):
            missing.add(seq.tokens[-1])
        return [(tokens, 1 / len(each)) for each in found for tokens in each]

    def release(self, seq: SequenceState) -> None:
        super().release(seq)
        self._missing.pop(seq, None)
