"""What every benchmark is built on: contestants that take turns, and the check of their text.

A machine's speed drifts within minutes, so contestants are never timed one after the other. They
are interleaved: by whole workloads with `interleave`, or by single engine steps with `race`.
stats.py turns the timings into ratios.
"""

import random
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from conf.errors import UserError
from conf.schema import DraftConfig
from serving.core.request import Request
from serving.core.sequence import SequenceState
from serving.llm import LLM

ContestantT = TypeVar("ContestantT")
WorkloadT = TypeVar("WorkloadT")
TextT = TypeVar("TextT")


class Measurement(NamedTuple):
    """What one contestant generated in one round, and how long that took."""

    tokens: int
    seconds: float


class PassCounts(NamedTuple):
    """Totals over decoding passes, with one pass counted for each sequence in a batch."""

    passes: int
    tokens: int
    drafted: int

    @classmethod
    def of(cls, counts: Counter[str]) -> "PassCounts":
        return cls(counts["passes"], counts["tokens"], counts["drafted"])

    @property
    def tokens_per_pass(self) -> float:
        return self.tokens / self.passes

    @property
    def rows_per_pass(self) -> float:
        """The tokens that a pass verifies: the newest one, and the draft."""
        return 1 + self.drafted / self.passes


class TextMatch(NamedTuple):
    """How many of a contestant's replies were the same as plain decoding's."""

    same: int
    total: int

    @classmethod
    def of(cls, replies: Sequence[TextT], plain_replies: Sequence[TextT]) -> "TextMatch":
        same = sum(reply == plain for reply, plain in zip(replies, plain_replies, strict=True))
        return cls(same, len(replies))

    def require_all(self, name: str) -> None:
        """Fail the benchmark if any reply differed."""
        if self.same != self.total:
            raise UserError(f"the text of {name!r} differed from plain decoding's, which is a bug")


def keeps_text(draft: DraftConfig, temperature: float) -> bool:
    """Tell whether a method must give plain decoding's very text.

    Rejection sampling keeps only the text's distribution, unless decoding is greedy.
    """
    return draft.verifier == "match" or temperature == 0


def interleave(
    contestants: Sequence[ContestantT], workloads: Iterable[WorkloadT]
) -> Iterator[tuple[WorkloadT, list[ContestantT]]]:
    """Yield one round for each workload: it, and the contestants in a newly shuffled order."""
    rng = random.Random(0)
    for workload in workloads:
        yield workload, rng.sample(contestants, len(contestants))


class EngineRun:
    """Serves some requests on an idle engine, one timed step at a time.

    At most `clients` requests run at once. Time is read from the engine's own clock.
    """

    def __init__(self, llm: LLM, requests: Iterable[Request], clients: int = 1) -> None:
        self.seconds = 0.0
        self.decode_seconds = 0.0  # of the steps that had no prompt to prefill
        self._engine = llm.engine
        self._waiting = deque(requests)
        self._clients = clients
        self._seqs: list[SequenceState] = []
        self._counts_before = llm.engine.counts.copy()
        self._counts = Counter[str]()

    @property
    def done(self) -> bool:
        return not self._waiting and all(seq.finish for seq in self._seqs)

    @property
    def generated_tokens(self) -> int:
        return self._counts["generated_tokens"]

    @property
    def counts(self) -> PassCounts:
        return PassCounts.of(self._counts)

    @property
    def decoding(self) -> Measurement:
        """The tokens after each reply's first, and their time. Exact only for one client."""
        return Measurement(self.counts.tokens, self.decode_seconds)

    @property
    def replies(self) -> list[list[int]]:
        """The generated tokens, in the order of the requests."""
        return [seq.tokens[seq.prompt_length :] for seq in self._seqs]

    def step(self) -> None:
        engine = self._engine
        started_at = engine.speculator.clock()
        while self._waiting and len(engine.seqs) < self._clients:
            seq = engine.prepare(self._waiting.popleft())
            engine.add(seq)
            self._seqs.append(seq)
        only_decoding = all(seq.decoding for seq in engine.seqs.values())
        engine.step()
        seconds = engine.speculator.clock() - started_at
        self.seconds += seconds
        if only_decoding:
            self.decode_seconds += seconds
        self._counts = engine.counts - self._counts_before


def race(*runs: EngineRun) -> None:
    """Finish the runs. Whichever has generated the fewest tokens takes the next step."""
    while unfinished := [run for run in runs if not run.done]:
        min(unfinished, key=lambda run: run.generated_tokens).step()


def run_alone(llm: LLM, requests: Iterable[Request]) -> EngineRun:
    """Serve the requests one at a time, with no other contestant."""
    run = EngineRun(llm, requests)
    race(run)
    return run
