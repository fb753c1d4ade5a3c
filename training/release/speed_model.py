"""Estimates how fast a drafter would make the server, beside the suffix indexes.

It walks each reply step by step, as the engine would. The drafter is run only at the depths where
a pass is expected to gain enough: the draft must be likely to get there, and the indexes unsure.
A token is accepted if the indexes had it first, or the drafter was run and did. A staged drafter's
pass also covers the depths that follow, for as long as the indexes are right.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from serving.spec_decode.cost_model import CostModel, Work
from training.evaluation import Replayed, by_conversation

MAX_ACCEPTED = 12  # in one step
SPARE_ROWS = 2  # in each pass: the newest token, and a draft token that is rejected
MIN_WEIGHT = 0.2  # of a node, for a staged drafter to give it a row
LONG_STREAK = 4  # of the indexes' hits; longer ones count as this
# The settings that are tried, of the least gain in tokens for which the drafter is run.
LEAST_GAINS = (math.inf, 0.6, 0.45, 0.3, 0.15, 0)


@dataclass(frozen=True)
class StepCosts:
    """What the engine has measured."""

    target: CostModel
    draft_pass: float  # in passes of the target
    staged: bool = False  # as a sibling is, whose guesses depend on the text alone


FREE_ROWS = StepCosts(CostModel([1, 1024], [1, 1]), draft_pass=0)  # so speed is tokens a pass


@dataclass(frozen=True)
class Chances:
    """What the engine could know before a pass: the chance of a hit, by the indexes' streak."""

    indexes: list[float]
    either: list[float]  # by the indexes or the drafter

    @classmethod
    def of(cls, results: Sequence[Replayed]) -> "Chances":
        streaks = np.concatenate([_streaks(result) for result in results])
        index_hits = np.concatenate([result.index_hits for result in results])
        drafter_hits = np.concatenate([result.ranks[:, 0] == 0 for result in results])

        def by_streak(hits: NDArray[np.bool]) -> list[float]:
            return (np.bincount(streaks, hits) / np.bincount(streaks).clip(min=1)).tolist()

        return cls(by_streak(index_hits), by_streak(index_hits | drafter_hits))


def speed_ups(results: Sequence[Replayed], costs: StepCosts) -> list[float]:
    """Return the speed over plain decoding's on each conversation, at the best setting for all.

    A drafter that costs more than it gains is never run, as the tuner would drop it.
    """
    if not results:
        return []
    groups, chances = by_conversation(results), Chances.of(results)
    by_setting = [
        [_speed_up(group, chances, least_gain, costs) for group in groups]
        for least_gain in LEAST_GAINS
    ]
    return max(by_setting, key=fmean)


def _speed_up(
    results: Sequence[Replayed], chances: Chances, least_gain: float, costs: StepCosts
) -> float:
    plain_pass = costs.target.seconds(Work(1))
    tokens = 0
    passes = 0.0
    for result in results:
        streaks = _streaks(result)
        position = 0
        while position < len(result.ranks):
            ranks = result.ranks[position]
            if costs.staged:
                ranks = result.ranks[position : position + MAX_ACCEPTED, 0]
            ahead = streaks[position : position + len(ranks)]
            depths, draft_passes = _drafted_depths(ahead, chances, least_gain, costs.staged)
            drafter_hits = [depth for depth in depths if ranks[depth] == 0]
            accepted = _accepted_from(result, position, drafter_hits)
            rows = SPARE_ROWS + max(accepted, len(depths))
            passes += (
                costs.target.seconds(Work(rows)) / plain_pass + draft_passes * costs.draft_pass
            )
            position += 1 + accepted
        tokens += len(result.ranks)
    return tokens / passes


def _streaks(result: Replayed) -> list[int]:
    """Count, at each position, how many times in a row the indexes have just been right."""
    streaks = [0]
    for hit in result.index_hits[:-1]:
        streaks.append(min(streaks[-1] + 1, LONG_STREAK) if hit else 0)
    return streaks


def _drafted_depths(
    streaks: Sequence[int], chances: Chances, least_gain: float, staged: bool
) -> tuple[list[int], int]:
    """Choose the depths of one step's chain that the drafter answers for, and count its passes."""
    depths = []
    passes = 0
    weight = 1.0
    is_covered = False
    for depth, streak in enumerate(streaks):
        is_covered = is_covered and staged and streak > 0 and weight >= MIN_WEIGHT
        if not is_covered and weight * (1 - chances.indexes[streak]) >= least_gain:
            is_covered = True
            passes += 1
        if is_covered:
            depths.append(depth)
        weight *= (chances.either if is_covered else chances.indexes)[streak]
    return depths, passes


def _accepted_from(result: Replayed, start: int, drafter_hits: Sequence[int]) -> int:
    index_hits = result.index_hits[start : start + MAX_ACCEPTED]
    for depth, index_hit in enumerate(index_hits):
        if not (index_hit or depth in drafter_hits):
            return depth
    return len(index_hits)
