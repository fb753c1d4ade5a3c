"""Runs an engine on recorded replies, with no forward pass of the target.

Verification only matches tokens. So a replay accepts just what a real run would, for any proposer
that reads nothing of the target but the true text's features. Each pass moves the speculator's
clock by what the cost curve says, so the tuner learns as it would in a real run.

A replay's text is the recording's by construction, so it says nothing of a method's correctness.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from datastore.records import Trace
from serving.core.batch import ForwardBatch
from serving.core.outputs import Logprobs
from serving.core.tree import Tree
from serving.engine.engine import Engine
from serving.models.target_head import TargetHead
from serving.sampling.base import TOP_TOKENS, PendingSample
from serving.spec_decode.baselines.neural.parallel_draft import ParallelDraftProposer
from serving.spec_decode.baselines.neural.self_draft import SelfDraftProposer
from serving.spec_decode.cost_model import Work
from serving.spec_decode.proposer import Proposer


def can_replay(proposer: Proposer) -> bool:
    """Tell whether a proposer reads nothing of the target but the true text's tokens and features.

    It may say so itself, in an attribute `replays`. Otherwise its hooks and its class tell.
    """
    reads_logits = _overrides(proposer, "follow") or _overrides(proposer, "observe")
    needs_real_pass = isinstance(proposer, SelfDraftProposer | ParallelDraftProposer)
    return getattr(proposer, "replays", not (reads_logits or needs_real_pass))


def learns_online(proposer: Proposer) -> bool:
    """Tell whether a proposer learns from replies or passes by itself, with no trainer."""
    return _overrides(proposer, "learn") or _overrides(proposer, "observe")


def _overrides(proposer: Proposer, hook: str) -> bool:
    return getattr(type(proposer), hook) is not getattr(Proposer, hook)


@dataclass(frozen=True)
class Recording:
    """What the target made of one request."""

    tokens: list[int]  # the prompt, and then the reply
    features: Tensor  # of the last tokens, but for the very last, which no pass has seen
    likeliest: Sequence[dict[int, float]]  # the target's top tokens at each place in the reply


Recordings = Mapping[str, Recording]  # by request id


def recording_of(trace: Trace, features: Tensor, target_head: TargetHead) -> Recording:
    reply_length = len(trace.tokens) - trace.prompt_length
    tokens, probs = target_head.top_tokens(features[-reply_length:])
    rows = zip(tokens[:, :TOP_TOKENS].tolist(), probs[:, :TOP_TOKENS].tolist(), strict=True)
    likeliest = [dict(zip(row_tokens, row_probs, strict=True)) for row_tokens, row_probs in rows]
    # A long reply's trace has the features of only its last tokens.
    unknown: list[dict[int, float]] = [{}] * (reply_length - len(likeliest))
    return Recording(trace.tokens, features, unknown + likeliest)


@dataclass(frozen=True)
class RecordedOutput:
    """A `SamplerOutput` that is read from a recording."""

    tree: Tree
    recording: Recording
    start: int  # the sequence's length before the pass

    def token(self, row: int) -> int:
        position = self.start
        while row:  # by the flat list, since a sampler makes no `Node`s either
            row, position = self.tree.parents[row], position + 1
        return self.recording.tokens[position]

    def logprobs(self, row: int, token: int) -> Logprobs:
        raise NotImplementedError("a recording holds no logprobs")

    def likeliest(self, row: int) -> dict[int, float]:
        """Return the recorded top tokens, or none for a row that is off the true text."""
        node = self.tree.rows[row]
        tokens = self.recording.tokens
        position = self.start + node.depth
        if position >= len(tokens) or list(node.branch) != tokens[self.start : position]:
            return {}
        return self.recording.likeliest[position - self.tree.seq.prompt_length]


class RecordedTarget:
    """Stands in for both the target and the sampler."""

    keeps_own_cache = False

    def __init__(self, engine: Engine, recordings: Recordings) -> None:
        self.spec = engine.target.spec
        self.backend = engine.target.backend
        self.loras = engine.target.loras
        self.seconds = 0.0  # that the passes would have taken
        self._engine = engine
        self._recordings = recordings
        self._costs = engine.speculator.costs

    def forward(self, batch: ForwardBatch, cache: object) -> tuple[None, Tensor]:
        """Return no logits, and the recorded features.

        A row off the true text gets the features of its position. It is never kept.
        """
        by_page_table = {id(seq.pages): seq for seq in self._engine.seqs.values()}
        segments = {by_page_table[id(segment.pages)]: segment for segment in batch.segments}
        work = Work.of({seq: segment.count for seq, segment in segments.items()})
        self.seconds += self._costs.seconds(work)
        features = []
        for seq, segment in segments.items():
            recording = self._recordings[seq.request.id]
            recorded = len(recording.features)
            first_recorded = len(recording.tokens) - 1 - recorded
            rows = torch.tensor(segment.positions()) - first_recorded
            features.append(recording.features[rows.clamp(0, recorded - 1)])
        return None, torch.cat(features).to(self.backend.device)

    def launch(self, trees: Sequence[Tree], logits: Tensor) -> PendingSample:
        outputs = [
            RecordedOutput(tree, self._recordings[tree.seq.request.id], len(tree.seq.tokens))
            for tree in trees
        ]
        return PendingSample(wait=lambda: outputs)


@contextmanager
def replaying(engine: Engine, recordings: Recordings) -> Iterator[None]:
    """Make the engine serve from recordings within the block. Its cost curve learns nothing."""
    speculator = engine.speculator
    recorded = RecordedTarget(engine, recordings)
    target, sampler = engine.target, engine.sampler
    costs, clock = speculator.costs, speculator.clock
    engine.target = recorded  # type: ignore[assignment]
    engine.sampler = recorded
    speculator.costs = copy.deepcopy(costs)
    speculator.clock = lambda: clock() + recorded.seconds
    try:
        yield
    finally:
        engine.cache.block_manager.forget_prefixes()  # no keys were written to those pages
        engine.target, engine.sampler = target, sampler
        speculator.costs, speculator.clock = costs, clock
