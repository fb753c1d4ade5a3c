"""Runs an engine on recorded replies, with no pass of the target.

Verification only matches tokens. So this accepts just what a real run would, for any source that
reads nothing of the target but the true text's features. Each pass moves the speculator's clock by
what the cost curve says, so the tuner learns as it would in a real run.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from serving.core.batch import ForwardBatch
from serving.core.outputs import Logprobs
from serving.core.sequence import SequenceState
from serving.core.tree import Tree
from serving.engine.engine import Engine
from serving.sampling.base import PendingSample
from serving.spec_decode.baselines.neural.parallel_draft import ParallelDraftProposer
from serving.spec_decode.baselines.neural.self_draft import SelfDraftProposer
from serving.spec_decode.cost_model import Work
from serving.spec_decode.proposer import Proposer


def can_replay(proposer: Proposer) -> bool:
    """Tell whether it reads nothing of the target but the true text's tokens and features."""
    reads_logits = _overrides(proposer, "follow") or _overrides(proposer, "observe")
    needs_real_pass = isinstance(proposer, SelfDraftProposer | ParallelDraftProposer)
    return getattr(proposer, "replays", not (reads_logits or needs_real_pass))


def remembers(proposer: Proposer) -> bool:
    """Tell whether it learns from replies or passes by itself."""
    return _overrides(proposer, "learn") or _overrides(proposer, "observe")


def _overrides(proposer: Proposer, hook: str) -> bool:
    return getattr(type(proposer), hook) is not getattr(Proposer, hook)


@dataclass(frozen=True)
class Recording:
    tokens: list[int]
    features: Tensor  # of the last tokens, the very last aside
    likeliest: Sequence[dict[int, float]]  # at each place of the reply


@dataclass(frozen=True)
class Recorded:
    tree: Tree
    recording: Recording
    start: int  # the job's tokens before the pass

    def token(self, row: int) -> int:
        return self.recording.tokens[self.start + self.tree.rows[row].depth]

    def logprobs(self, row: int, token: int) -> Logprobs:
        raise NotImplementedError

    def likeliest(self, row: int) -> dict[int, float]:
        """Nothing is known off the true text."""
        node, tokens = self.tree.rows[row], self.recording.tokens
        at = self.start + node.depth
        true = at < len(tokens) and [*node.branch] == tokens[self.start : at]
        return self.recording.likeliest[at - self.tree.seq.prompt_length] if true else {}


class Playback:
    """Stands in for the target and the sampler."""

    def __init__(self, engine: Engine, recordings: Mapping[str, Recording]) -> None:
        self._engine, self._recordings = engine, recordings
        self.spec, self.backend = engine.target.spec, engine.target.backend
        self._costs = engine.speculator.costs
        self.seconds = 0.0  # that the passes would have taken

    def forward(self, batch: ForwardBatch, cache: object) -> tuple[None, Tensor]:
        """A row off the true text gets the features of its position, and is never kept."""
        seqs: dict[int, SequenceState] = {id(seq.pages): seq for seq in self._engine.seqs.values()}
        work = Work.of({seqs[id(segment.pages)]: segment.count for segment in batch.segments})
        self.seconds += self._costs.seconds(work)
        rows = []
        for segment in batch.segments:
            recording = self._recordings[seqs[id(segment.pages)].request.id]
            held, skipped = len(recording.features), len(recording.tokens) - 1
            at = torch.tensor(segment.positions()) - skipped + held
            rows.append(recording.features[at.clamp(0, held - 1)])
        return None, torch.cat(rows).to(self.backend.device)

    def launch(self, trees: Sequence[Tree], logits: Tensor) -> PendingSample:
        found = [Recorded(t, self._recordings[t.seq.request.id], len(t.seq.tokens)) for t in trees]
        return PendingSample(wait=lambda: found)


@contextmanager
def replaying(engine: Engine, recordings: Mapping[str, Recording]) -> Iterator[None]:
    """By request id. The cost curve learns nothing meanwhile."""
    speculator, playback = engine.speculator, Playback(engine, recordings)
    clock = speculator.clock
    before = engine.target, engine.sampler, speculator.costs, clock
    speculator.clock = lambda: clock() + playback.seconds
    engine.target, engine.sampler = playback, playback  # type: ignore[assignment]
    speculator.costs = copy.deepcopy(speculator.costs)
    try:
        yield
    finally:
        engine.cache.block_manager.forget_prefixes()  # no keys were written to those pages
        engine.target, engine.sampler, speculator.costs, speculator.clock = before
