"""Bandits over sources and draft budgets, paid in tokens over time.

Time is counted in plain passes over the same batch. In seconds, an arm would be blamed for the long
contexts, or the busy machine, that it happened to be tried on.
"""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

HORIZON = 4000  # steps remembered at each load, as drafters improve and traffic moves
# Steps for which a choice stands. In one step alone, an arm could take the easy tokens and leave
# the hard one to the next, and a source's catching up would be charged to it every time.
TURN = 8
MACHINE_SPREAD = 0.1  # of a step's speed
LEAST_LUCK = 0.5  # the spread allowed for even where no draft has ever been accepted
# Arms are tried only while all steps together are within this share of plain decoding's speed...
ALLOWANCE = 0.01
CREDIT = 1.0  # ...or within this many tokens of it


@dataclass(frozen=True)
class Arm:
    sources: tuple[str, ...]
    rows: int  # for each request, the root included
    mode: int = 1  # of the source that has several

    @property
    def name(self) -> str:
        name = f"{'+'.join(self.sources)}:{self.rows}" if self.sources else "plain"
        return name if self.mode == 1 else f"{name}:{self.mode}"


PLAIN = Arm((), 1)


@dataclass
class ArmStats:
    """Sums in which old steps fade."""

    steps: float = 0.0
    tokens: float = 0.0  # for each request, so that batches of different sizes compare
    squares: float = 0.0  # of the tokens
    time: float = 0.0
    loss: float = 0.0  # EXP3's

    def fade(self, factor: float) -> None:
        for name, value in vars(self).items():
            setattr(self, name, value * factor)

    def add(self, other: "ArmStats") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    @property
    def speed(self) -> float:
        return self.tokens / self.time

    @property
    def spread(self) -> float:
        """The deviation of a step's tokens, relative to their mean."""
        return math.sqrt(max(self.squares * self.steps / self.tokens**2 - 1, 0))


class Tuner(ABC):
    """Keeps a separate record for each doubling of the load."""

    def __init__(self) -> None:
        self._loads: dict[int, dict[str, ArmStats]] = {}
        self._turns: dict[int, tuple[Arm, int]] = {}  # the arm on trial, and its steps left
        self._untold: dict[int, dict[str, ArmStats]] = {}  # its own steps, for other replicas

    def choose(self, arms: Sequence[Arm], load: int, explore: bool) -> Arm:
        """The arms go from the dearest, which is the best guess, to PLAIN."""
        bucket = load.bit_length()
        tallies = self._loads.get(bucket, {})
        known = {arm: tallies[arm.name] for arm in arms if arm.name in tallies}
        known = {arm: tally for arm, tally in known.items() if tally.steps >= 1}
        if not explore:
            return _best(known, arms[0])
        arm, left = self._turns.get(bucket, (PLAIN, 0))
        if PLAIN in known and _in_debt(tallies):
            arm, left = max(known, key=lambda arm: known[arm].speed), 1
        elif not left or arm not in arms:
            untried = [arm for arm in arms if arm not in known]
            # The cheapest first, so that its gains pay for trying the others.
            arm, left = untried[-1] if untried else self._explore(known), TURN
        self._turns[bucket] = arm, left
        return arm

    def forget(self, source: str) -> None:
        """A source has changed, so what is known of its arms counts for at most two turns."""
        for tallies in self._loads.values():
            for name, tally in tallies.items():
                if source in name.partition(":")[0].split("+"):
                    tally.fade(min(2 * TURN / tally.steps, 1))

    def observe(self, arm: Arm, load: int, tokens: int, time: float) -> ArmStats:
        bucket, step = load.bit_length(), ArmStats(1, tokens / load, (tokens / load) ** 2, time)
        self._untold.setdefault(bucket, {}).setdefault(arm.name, ArmStats()).add(step)
        self._turns[bucket] = arm, self._turns[bucket][1] - 1
        return self._add(bucket, arm.name, step)

    def take_delta(self) -> dict[str, Any]:
        """Its own steps since the last time. In plain passes, they compare across machines."""
        untold, self._untold = self._untold, {}
        return _written(untold)

    def apply_delta(self, told: dict[str, Any]) -> None:
        for bucket, tallies in _read(told).items():
            for name, tally in tallies.items():
                self._add(bucket, name, tally)

    def state(self) -> dict[str, Any]:
        return _written(self._loads)

    def restore(self, state: dict[str, Any]) -> None:
        self._loads = _read(state)

    def _add(self, bucket: int, name: str, steps: ArmStats) -> ArmStats:
        tallies = self._loads.setdefault(bucket, {})
        for tally in tallies.values():
            tally.fade((1 - 1 / HORIZON) ** steps.steps)
        tallies.setdefault(name, ArmStats()).add(steps)
        return tallies[name]

    @abstractmethod
    def _explore(self, known: dict[Arm, ArmStats]) -> Arm:
        """The arm for the next turn."""


def _written(loads: dict[int, dict[str, ArmStats]]) -> dict[str, Any]:
    """By the least load of each bucket, then by arm."""
    return {
        str(1 << bits - 1): {name: dict(vars(tally)) for name, tally in tallies.items()}
        for bits, tallies in loads.items()
    }


def _read(state: dict[str, Any]) -> dict[int, dict[str, ArmStats]]:
    return {
        int(load).bit_length(): {name: ArmStats(**tally) for name, tally in tallies.items()}
        for load, tallies in state.items()
    }


def _in_debt(tallies: dict[str, ArmStats]) -> bool:
    owed = (1 - ALLOWANCE) * tallies[PLAIN.name].speed * sum(t.time for t in tallies.values())
    return sum(tally.tokens for tally in tallies.values()) + CREDIT < owed


def _best(known: dict[Arm, ArmStats], guess: Arm) -> Arm:
    """A guess that beats plain decoding stands until another arm is known to be better."""
    if guess not in known and len(known) < 2:
        return guess
    doubt = _doubts(known)
    if guess in known and (PLAIN not in known or known[guess].speed > known[PLAIN].speed):
        doubt[guess] = 0
    return max(known, key=lambda arm: known[arm].speed - doubt[arm] / 2)


def _doubts(known: dict[Arm, ArmStats]) -> dict[Arm, float]:
    """How far each arm's true speed may be from its record.

    Drafting arms borrow the widest spread and the best speed of any arm, or one that began with a
    run of misses would look sure to be bad. Plain decoding has no luck to allow for.
    """
    tallies = known.values()
    spread = max(LEAST_LUCK, *(tally.spread for tally in tallies)) + MACHINE_SPREAD
    scale = max(tally.speed for tally in tallies)
    scale *= math.sqrt(math.log1p(sum(tally.steps for tally in tallies)))
    return {
        arm: (spread if arm.sources else MACHINE_SPREAD) * scale / math.sqrt(tally.steps)
        for arm, tally in known.items()
    }


class UcbTuner(Tuner):
    """UCBSpec: the arm that may be the fastest, by total tokens over total time."""

    def _explore(self, known: dict[Arm, ArmStats]) -> Arm:
        doubt = _doubts(known)
        return max(known, key=lambda arm: known[arm].speed + doubt[arm])


class Exp3Tuner(Tuner):
    """EXP3Spec: draws arms by their estimated losses. It assumes nothing of the traffic, and pays
    for that by trying slow arms more often."""

    def __init__(self) -> None:
        super().__init__()
        self._random = random.Random(0)
        self._drawn: dict[Arm, tuple[float, float]] = {}  # with what chance, and the speed to beat

    def observe(self, arm: Arm, load: int, tokens: int, time: float) -> ArmStats:
        tally = super().observe(arm, load, tokens, time)
        if arm in self._drawn:
            prob, fastest = self._drawn[arm]
            # The share of a usual step's time that the fastest arm would have saved.
            wasted = (time - tokens / load / fastest) * tally.steps / tally.time
            tally.loss += wasted / prob / TURN
        return tally

    def _explore(self, known: dict[Arm, ArmStats]) -> Arm:
        turns = max(sum(tally.steps for tally in known.values()) / TURN, 1)
        rate = math.sqrt(math.log(len(known)) / (turns * len(known)))
        least = min(tally.loss for tally in known.values())
        # The floor bounds what one unlikely draw can add to a loss.
        weights = {arm: math.exp(rate * (least - t.loss)) + 0.02 for arm, t in known.items()}
        (arm,) = self._random.choices(list(weights), list(weights.values()))
        fastest = max(tally.speed for tally in known.values())
        self._drawn = {arm: (weights[arm] / sum(weights.values()), fastest)}
        return arm


TUNERS: dict[str, type[Tuner]] = {"ucb": UcbTuner, "exp3": Exp3Tuner}
