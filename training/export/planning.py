"""Estimates another server's speed under each way of drafting, along held-out replies.

Those servers draft one greedy chain of a fixed length. llama.cpp tries its n-gram cache first.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from serving.spec_decode.cost_model import CostModel, Work
from training.data.example import Example
from training.evaluation import Ranks
from training.export import ngram_cache
from training.export.ngram_cache import NgramCache
from training.export.servers import Plan, Server

MAX_DRAFT_TOKENS = 8


class NgramDraft(NamedTuple):
    drafted: int
    accepted: int


@dataclass(frozen=True)
class Replay:
    """One drafter along the replies."""

    ranks: Sequence[Ranks]
    token_cost: float  # of a draft token, in plain passes of the target


class Estimate(NamedTuple):
    plan: Plan
    tokens_per_pass: float
    speed_up: float  # over plain decoding


def replay_ngrams(examples: Sequence[Example], corpus: NgramCache) -> list[list[NgramDraft]]:
    """Draft from every position. The server also counts all that it reads and writes."""
    seen = NgramCache()
    drafts = []
    for example in examples:
        tokens = example.trace.tokens
        first = len(tokens) - example.size
        seen.add(tokens, 0, first)
        own = []
        for position in range(first, len(tokens)):
            context = tokens[max(position - ngram_cache.MAX_ORDER, 0) : position]
            chain = ngram_cache.draft(seen, corpus, context)
            matches = [a == b for a, b in zip(chain, tokens[position:], strict=False)]
            own.append(NgramDraft(len(chain), [*matches, False].index(False)))
            seen.add(tokens, position, position + 1)
        drafts.append(own)
    return drafts


def estimate_plans(
    server: Server,
    row_costs: Sequence[float],
    replays: Mapping[str, Replay],
    ngrams: Sequence[Sequence[NgramDraft]] | None,
) -> list[Estimate]:
    """Return an estimate for each plan, the fastest first. `replays` are by kind of drafter."""
    costs = CostModel.of_first_rows([each / row_costs[0] for each in row_costs])
    estimates = [
        _estimate(plan, costs, replays.get(plan.kind or ""), ngrams if plan.uses_corpus else None)
        for plan in _plans(server, list(replays), has_corpus=ngrams is not None)
    ]
    return sorted(estimates, key=lambda estimate: -estimate.speed_up)


def _plans(server: Server, kinds: Sequence[str], *, has_corpus: bool) -> Iterator[Plan]:
    for kind in kinds:
        for tokens in range(1, MAX_DRAFT_TOKENS + 1):
            yield Plan(kind, tokens, uses_corpus=False)
            if has_corpus and server.mixes_corpus:
                yield Plan(kind, tokens, uses_corpus=True)
    if has_corpus:
        yield Plan(None, 0, uses_corpus=True)


def _estimate(
    plan: Plan,
    costs: CostModel,
    replay: Replay | None,
    ngrams: Sequence[Sequence[NgramDraft]] | None,
) -> Estimate:
    sizes = [len(each) for each in (replay.ranks if replay else ngrams or ())]
    passes = 0
    time = 0.0
    for reply, size in enumerate(sizes):
        position = 0
        while position < size:
            drafted, accepted = ngrams[reply][position] if ngrams else (0, 0)
            if replay and not drafted:
                drafted = plan.draft_tokens
                accepted = int((replay.ranks[reply][position, :drafted] == 0).cumprod().sum())
                time += drafted * replay.token_cost
            time += costs.seconds(Work(1 + drafted))
            passes += 1
            position += 1 + accepted
    return Estimate(plan, sum(sizes) / passes, sum(sizes) / time)
