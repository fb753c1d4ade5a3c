"""Lookahead decoding: spare rows of the target's pass run a Jacobi iteration on the text ahead."""

import random
from collections import defaultdict, deque
from dataclasses import dataclass, field

from serving.core.sequence import Job
from serving.core.tree import Tree
from serving.sampling.base import Readout
from serving.spec_decode.baselines.retrieval.retriever import Continuations, Retriever
from serving.spec_decode.context import Kit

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


class Lookahead(Retriever):
    """The window's attention mask is a tree, so it travels as part of the draft. Each column's
    trail is an n-gram for the pool, and those that start with the newest token are verified."""

    name = "lookahead"
    replays = False

    def __init__(self, kit: Kit) -> None:
        super().__init__(kit)
        self._guesses: dict[Job, Guesses] = {}

    def continuations(self, job: Job) -> Continuations:
        if job not in self._guesses:
            chance = random.Random(0)
            self._guesses[job] = Guesses(
                [chance.choices(job.tokens, k=WINDOW) for _ in range(LEVELS)]
            )
        guesses = self._guesses[job]
        return [(tokens, 1) for tokens in (*guesses.trails(), *guesses.pool[job.tokens[-1]])]

    def follow(self, tree: Tree, readout: Readout) -> None:
        if not (guesses := self._guesses.get(tree.job)):
            return
        rows, newest = {node.branch: row for row, node in enumerate(tree.rows)}, []
        for trail in guesses.trails():
            chances = readout.likeliest(rows[tuple(trail)]) if tuple(trail) in rows else {}
            newest.append(max(chances, key=chances.__getitem__, default=trail[-1]))
            first, *rest = *trail[-LEVELS:], newest[-1]
            if chances:
                guesses.note(first, tuple(rest))
        guesses.levels = [*guesses.levels[1:], newest]

    def release(self, job: Job) -> None:
        super().release(job)
        self._guesses.pop(job, None)
