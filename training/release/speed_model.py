"""Estimates how fast a drafter would make the server, beside the suffix indexes.

It walks each reply step by step, as the engine would. At a depth that the drafter is run for, a
token is accepted if the drafter or the indexes had it first. Deeper, only the indexes count.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from serving.spec_decode.cost_model import CostModel, Work
from training.evaluation import CHAIN_DEPTH, Replayed, by_conversation

MAX_ACCEPTED = 12  # in one step
SPARE_ROWS = 2  # in each pass: the newest token, and a draft token that is rejected


@dataclass(frozen=True)
class StepCosts:
    """What the engine has measured."""

    target: CostModel
    draft_pass: float  # in passes of the target


FREE_ROWS = StepCosts(CostModel([1, 1024], [1, 1]), draft_pass=0)  # so speed is tokens a pass


def speed_ups(results: Sequence[Replayed], costs: StepCosts) -> list[float]:
    """Return the speed over plain decoding's on each conversation, at the best depth for all.

    That depth is 0 for a drafter that costs more than it gains, as the tuner would not run it.
    """
    groups = by_conversation(results)
    by_depth = [
        [_speed_up(group, depth, costs) for group in groups] for depth in range(CHAIN_DEPTH + 1)
    ]
    return max(by_depth, key=fmean) if groups else []


def _speed_up(results: Sequence[Replayed], depth: int, costs: StepCosts) -> float:
    plain_pass = costs.target.seconds(Work(1))
    tokens = 0
    passes = 0.0
    for result in results:
        position = 0
        while position < len(result.ranks):
            accepted = _accepted_from(result, position, depth)
            rows = SPARE_ROWS + max(accepted, depth)
            passes += costs.target.seconds(Work(rows)) / plain_pass + depth * costs.draft_pass
            position += 1 + accepted
        tokens += len(result.ranks)
    return tokens / passes


def _accepted_from(result: Replayed, start: int, depth: int) -> int:
    index_hits = result.index_hits[start : start + MAX_ACCEPTED]
    for offset, index_hit in enumerate(index_hits):
        if not (index_hit or (offset < depth and result.ranks[start, offset] == 0)):
            return offset
    return len(index_hits)
