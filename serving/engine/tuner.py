"""A bandit over draft budgets, paid in tokens per second."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

HORIZON = 4000  # steps remembered at each load, as drafters improve and traffic moves
SPREAD = 0.7  # about the deviation of one step's speed, relative to the mean
FIRST_TRIALS = 4


@dataclass(frozen=True)
class Arm:
    sources: tuple[str, ...]
    rows: int  # for each request, the root included

    @property
    def name(self) -> str:
        return f"{'+'.join(self.sources)}:{self.rows}" if self.sources else "plain"


PLAIN = Arm((), 1)


@dataclass
class Tally:
    steps: float = 0.0
    tokens: float = 0.0  # for each request, so that batches of different sizes compare
    seconds: float = 0.0

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


class Tuner:
    """Discounted UCB on total tokens over total time, kept apart for each doubling of the load."""

    def __init__(self) -> None:
        self._loads: dict[int, dict[str, Tally]] = {}

    def choose(self, arms: Sequence[Arm], load: int, explore: bool) -> Arm:
        """`arms[0]` is the best guess, which stands until another is known to be better."""
        tallies = self._loads.get(load.bit_length(), {})
        known = {arm: tallies.get(arm.name, Tally()) for arm in arms}
        newest = min(arms, key=lambda arm: known[arm].steps)
        if explore and known[newest].steps < FIRST_TRIALS:
            return newest
        tried = {arm: tally for arm, tally in known.items() if tally.steps >= 1}
        if arms[0] not in tried:
            return arms[0]
        # Doubt is measured against the best speed, or an arm that began badly would never recover.
        scale = SPREAD * max(tally.speed for tally in tried.values())
        scale *= math.sqrt(math.log1p(sum(tally.steps for tally in tried.values())))
        doubt = {arm: scale / math.sqrt(tally.steps) for arm, tally in tried.items()}
        if explore:
            return max(tried, key=lambda arm: tried[arm].speed + doubt[arm])
        return max(tried, key=lambda arm: tried[arm].speed - doubt[arm] * (arm != arms[0]))

    def observe(self, arm: Arm, load: int, tokens: float, seconds: float) -> None:
        tallies = self._loads.setdefault(load.bit_length(), {})
        keep = 1 - 1 / HORIZON
        for tally in tallies.values():
            tally.steps *= keep
            tally.tokens *= keep
            tally.seconds *= keep
        tally = tallies.setdefault(arm.name, Tally())
        tally.steps += 1
        tally.tokens += tokens / load
        tally.seconds += seconds

    def state(self) -> dict[str, Any]:
        """By the least load of each bucket, then by arm."""
        return {
            str(1 << bits - 1): {name: dict(vars(tally)) for name, tally in tallies.items()}
            for bits, tallies in self._loads.items()
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._loads = {
            int(load).bit_length(): {name: Tally(**tally) for name, tally in tallies.items()}
            for load, tallies in state.items()
        }
