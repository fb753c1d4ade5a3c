"""Estimates another server's speed under each way of drafting, along held-out replies.

Those servers draft one greedy chain of a fixed length. llama.cpp tries its n-gram cache first, and
can end a chain where the drafter is unsure.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from serving.spec_decode.cost_model import CostModel, Work
from training.data.example import Example
from training.evaluation import Ranks
from training.export import ngram_cache
from training.export.ngram_cache import NgramCache
from training.export.servers import Plan, Server

MAX_DRAFT_TOKENS = 8
MIN_CONFIDENCES = (0, 0.5, 0.7, 0.8, 0.9, 0.95)


class Draft(NamedTuple):
    drafted: int
    accepted: int


class Chains(NamedTuple):
    """A drafter's chains from every position of one reply."""

    ranks: Ranks
    # [position, depth]: the probability of its likeliest token. Past a miss, it is that after the
    # true token, which stands in for that after the drafted one.
    confidences: NDArray[np.float32] | None = None


@dataclass(frozen=True)
class Replay:
    """One drafter along the replies."""

    chains: Sequence[Chains]
    token_cost: float  # of a draft token, in plain passes of the target


class Estimate(NamedTuple):
    plan: Plan
    tokens_per_pass: float
    speed_up: float  # over plain decoding


def replay_ngrams(examples: Sequence[Example], corpus: NgramCache) -> list[list[Draft]]:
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
            own.append(Draft(len(chain), [*matches, False].index(False)))
            seen.add(tokens, position, position + 1)
        drafts.append(own)
    return drafts


def estimate_plans(
    server: Server,
    row_costs: Sequence[float],
    replays: Mapping[str, Replay],
    ngrams: Sequence[Sequence[Draft]] | None,
) -> list[Estimate]:
    """Return an estimate for each plan, the fastest first. `replays` are by kind of drafter."""
    costs = CostModel.of_first_rows([each / row_costs[0] for each in row_costs])
    estimates = [
        _estimate(plan, costs, replays.get(plan.kind or ""), ngrams if plan.uses_corpus else None)
        for plan in _plans(server, replays, has_corpus=ngrams is not None)
    ]
    return sorted(estimates, key=lambda estimate: -estimate.speed_up)


def _plans(server: Server, replays: Mapping[str, Replay], *, has_corpus: bool) -> Iterator[Plan]:
    for kind, replay in replays.items():
        has_confidences = all(each.confidences is not None for each in replay.chains)
        thresholds = MIN_CONFIDENCES if has_confidences else (0,)
        for threshold, tokens in product(thresholds, range(1, MAX_DRAFT_TOKENS + 1)):
            yield Plan(kind, tokens, uses_corpus=False, min_confidence=threshold)
            if has_corpus and server.mixes_corpus:
                yield Plan(kind, tokens, uses_corpus=True, min_confidence=threshold)
    if has_corpus:
        yield Plan(None, 0, uses_corpus=True)


def _estimate(
    plan: Plan,
    costs: CostModel,
    replay: Replay | None,
    ngrams: Sequence[Sequence[Draft]] | None,
) -> Estimate:
    drafts = [_drafts_of(plan, each) for each in replay.chains] if replay else []
    sizes = [len(each) for each in drafts or ngrams or ()]
    passes = 0
    time = 0.0
    for reply, size in enumerate(sizes):
        position = 0
        while position < size:
            drafted, accepted = ngrams[reply][position] if ngrams else (0, 0)
            if replay and not drafted:
                drafted, accepted = drafts[reply][position]
                # The token that ends a chain early has been paid for too.
                time += min(drafted + 1, plan.draft_tokens) * replay.token_cost
            time += costs.seconds(Work(1 + drafted))
            passes += 1
            position += 1 + accepted
    return Estimate(plan, sum(sizes) / passes, sum(sizes) / time)


def _drafts_of(plan: Plan, chains: Chains) -> list[Draft]:
    """Cut the chain from each position as the plan says."""
    is_right = chains.ranks[:, : plan.draft_tokens] == 0
    is_sure = np.ones_like(is_right)
    if chains.confidences is not None:
        is_sure = chains.confidences[:, : plan.draft_tokens] >= plan.min_confidence
    drafted = is_sure.cumprod(1).sum(1)
    accepted = (is_sure & is_right).cumprod(1).sum(1)
    return list(map(Draft, drafted.tolist(), accepted.tolist()))
