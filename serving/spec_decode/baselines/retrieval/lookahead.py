"""Lookahead decoding: spare rows of the target's pass run a Jacobi iteration on the text ahead."""

import random
from collections import defaultdict, deque

from serving.core.sequence import SequenceState
from serving.core.tree import Tree
from serving.sampling.base import SamplerOutput
from serving.spec_decode.baselines.retrieval.base import Continuations, RetrievalProposer
from serving.spec_decode.context import ProposerContext

WINDOW_SIZE = 5  # future positions
LEVELS = 3  # past iterations in the window, so an n-gram has LEVELS + 1 tokens
MAX_CANDIDATES = 5  # n-grams in the pool that start with the same token

Ngram = tuple[int, ...]


class LookaheadWindow:
    """One sequence's last few Jacobi iterations, and the pool of n-grams that they have given."""

    def __init__(self, tokens: list[int]) -> None:
        rng = random.Random(0)
        self.levels = [rng.choices(tokens, k=WINDOW_SIZE) for _ in range(LEVELS)]  # oldest first
        # The rest of each n-gram, by its first token. The least recently seen is dropped first.
        self.pool: defaultdict[int, deque[Ngram]] = defaultdict(
            lambda: deque(maxlen=MAX_CANDIDATES)
        )

    def trajectories(self) -> list[list[int]]:
        """Return a branch for each column: the oldest level up to it, and then the column."""
        oldest, *newer = self.levels
        return [
            oldest[: column + 1] + [level[column] for level in newer]
            for column in range(WINDOW_SIZE)
        ]

    def add_ngram(self, ngram: Ngram) -> None:
        candidates, rest = self.pool[ngram[0]], ngram[1:]
        if rest in candidates:
            candidates.remove(rest)
        candidates.append(rest)


class LookaheadProposer(RetrievalProposer):
    """Proposes the pool's n-grams that start with the newest token (Lookahead Decoding).

    The window's attention mask is a tree, so the window is sent to the target as part of the
    draft. Each column, with the target's next token, gives the pool an n-gram.
    """

    name = "lookahead"

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._windows: dict[SequenceState, LookaheadWindow] = {}

    def continuations(self, seq: SequenceState) -> Continuations:
        if seq not in self._windows:
            self._windows[seq] = LookaheadWindow(seq.tokens)
        window = self._windows[seq]
        return [(tokens, 1) for tokens in (*window.trajectories(), *window.pool[seq.tokens[-1]])]

    def follow(self, tree: Tree, sampled: SamplerOutput) -> None:
        window = self._windows.get(tree.seq)
        if window is None:
            return
        row_of = {node.branch: row for row, node in enumerate(tree.rows)}
        new_level = []
        for trajectory in window.trajectories():
            row = row_of.get(tuple(trajectory))
            probs = {} if row is None else sampled.likeliest(row)
            if probs:
                token = max(probs, key=probs.__getitem__)
                window.add_ngram((*trajectory[-LEVELS:], token))
            else:  # the column was left out of the pass, so it keeps its token
                token = trajectory[-1]
            new_level.append(token)
        window.levels = [*window.levels[1:], new_level]

    def release(self, seq: SequenceState) -> None:
        super().release(seq)
        self._windows.pop(seq, None)
