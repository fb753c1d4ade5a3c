"""A bandit over draft budgets, paid in tokens per second."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

HORIZON = 4000  # steps remembered at each load, as drafters improve and traffic moves
EXPLORATION = 0.5  # about the spread of one step's speed, relative to the mean
EVIDENCE = 30  # steps before an arm's average is trusted without exploring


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

    def bound(self, sign: int, total: float) -> float:
        return self.speed * (1 + sign * EXPLORATION * math.sqrt(math.log(total + 1) / self.steps))


class Tuner:
    """Discounted UCB on total tokens over total time, kept apart for each doubling of the load."""

    def __init__(self) -> None:
        self._loads: dict[int, dict[str, Tally]] = {}

    def choose(self, arms: Sequence[Arm], load: int, explore: bool) -> Arm:
        """`arms[0]` is the best guess, which stands until another is known to be better."""
        tallies = self._loads.get(load.bit_length(), {})
        known = {arm: tallies.get(arm.name, Tally()) for arm in arms}
        total = sum(tally.steps for tally in known.values())
        if explore:
            if (fresh := min(arms, key=lambda arm: known[arm].steps)) and known[fresh].steps < 3:
                return fresh
            return max(arms, key=lambda arm: known[arm].bound(+1, total))
        if known[arms[0]].steps < 1:
            return arms[0]
        rivals = [arm for arm in arms[1:] if known[arm].steps >= EVIDENCE]
        best = max(rivals, key=lambda arm: known[arm].bound(-1, total), default=arms[0])
        return best if known[best].bound(-1, total) > known[arms[0]].speed else arms[0]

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
