"""Lookahead decoding: spare rows of the target's pass run a Jacobi iteration on the text ahead."""

import random
from collections import defaultdict, deque
from dataclasses import dataclass, field

from serving.core.sequence import SequenceState
from serving.core.tree import Tree
from serving.sampling.base import SamplerOutput
from serving.spec_decode.baselines.retrieval.base import Continuations, RetrievalProposer
from serving.spec_decode.context import ProposerContext

WINDOW, LEVELS, CANDIDATES = 5, 3, 5


@dataclass
class Guesses:
    levels: list[list[int]]  # the last few iterations, the oldest first
    pool: defaultdict[int, deque[tuple[int, ...]]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=CANDIDATES))
    )

    def note(self, first: int, rest: tuple[int, ...]) -> None:
        if rest in (known := self.pool[first]):
            known.remove(rest)
        known.append(rest)

    def trails(self) -> list[list[int]]:
        """For each column: the oldest level up to it, and then the column itself."""
        oldest, *newer = self.levels
        return [oldest[: at + 1] + [level[at] for level in newer] for at in range(WINDOW)]


class LookaheadProposer(RetrievalProposer):
    """The window's attention mask is a tree, so it travels as part of the draft. Each column's
    trail is an n-gram for the pool, and those that start with the newest token are verified."""

    name = "lookahead"

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._guesses: dict[SequenceState, Guesses] = {}

    def continuations(self, seq: SequenceState) -> Continuations:
        if seq not in self._guesses:
            rng = random.Random(0)
            self._guesses[seq] = Guesses([rng.choices(seq.tokens, k=WINDOW) for _ in range(LEVELS)])
        guesses = self._guesses[seq]
        return [(tokens, 1) for tokens in (*guesses.trails(), *guesses.pool[seq.tokens[-1]])]

    def follow(self, tree: Tree, sampled: SamplerOutput) -> None:
        if not (guesses := self._guesses.get(tree.seq)):
            return
        rows, newest = {node.branch: row for row, node in enumerate(tree.rows)}, []
        for trail in guesses.trails():
            probs = sampled.likeliest(rows[tuple(trail)]) if tuple(trail) in rows else {}
            newest.append(max(probs, key=probs.__getitem__, default=trail[-1]))
            first, *rest = *trail[-LEVELS:], newest[-1]
            if probs:
                guesses.note(first, tuple(rest))
        guesses.levels = [*guesses.levels[1:], newest]

    def release(self, seq: SequenceState) -> None:
        super().release(seq)
        self._guesses.pop(seq, None)
