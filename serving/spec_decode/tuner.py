"""Multi-armed bandits that choose the proposers and the draft budget, for the most tokens in time.

Time is counted in plain passes over the same batch. In seconds, an arm would be blamed for the long
contexts, or the busy machine, that it happened to be tried on.
"""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

HORIZON = 4000  # steps remembered at each load, as drafters improve and traffic changes
# Steps for which a chosen arm is played. Judged on one step, an arm could take the easy tokens and
# leave the hard one to the next, and would pay for filling its drafter's KV cache every time.
TRIAL_STEPS = 8
TIMING_NOISE = 0.1  # the relative deviation of a step's speed that is due to the machine
MIN_TOKEN_NOISE = 0.5  # that of a step's tokens is taken to be this, even if no draft was accepted
# Exploration stops while all steps together trail plain decoding by more than this share of its
# tokens, plus this many tokens.
MAX_SLOWDOWN = 0.01
SLACK_TOKENS = 1.0


@dataclass(frozen=True)
class Arm:
    sources: tuple[str, ...]  # the proposers' names
    rows: int  # the most for each sequence, the root included
    mode: int = 1  # one of the costliest proposer's `modes`

    @property
    def name(self) -> str:
        """Its key in the status and in the saved state."""
        name = f"{'+'.join(self.sources)}:{self.rows}" if self.sources else "plain"
        return name if self.mode == 1 else f"{name}:{self.mode}"


PLAIN = Arm((), 1)


@dataclass
class ArmStats:
    """Exponentially decayed sums over an arm's steps. The fields' names are saved."""

    steps: float = 0.0
    tokens: float = 0.0  # for each sequence, so that batches of different sizes compare
    squares: float = 0.0  # of the tokens
    time: float = 0.0  # in plain passes
    loss: float = 0.0  # only for EXP3

    def decay(self, factor: float) -> None:
        self.steps *= factor
        self.tokens *= factor
        self.squares *= factor
        self.time *= factor
        self.loss *= factor

    def add(self, other: "ArmStats") -> None:
        self.steps += other.steps
        self.tokens += other.tokens
        self.squares += other.squares
        self.time += other.time
        self.loss += other.loss

    @property
    def speed(self) -> float:
        return self.tokens / self.time

    @property
    def token_noise(self) -> float:
        """The standard deviation of a step's tokens, relative to their mean."""
        return math.sqrt(max(self.squares * self.steps / self.tokens**2 - 1, 0))


@dataclass
class Trial:
    arm: Arm
    steps_left: int


StatsByName = dict[str, ArmStats]
StatsByBucket = dict[int, StatsByName]


class Tuner(ABC):
    """Runs one bandit for each bucket of load. The load doubles from one bucket to the next."""

    def __init__(self) -> None:
        self._stats: StatsByBucket = {}
        self._trials: dict[int, Trial] = {}
        self._unshared: StatsByBucket = {}  # its own steps that other replicas have yet to get

    def choose(self, arms: Sequence[Arm], load: int, explore: bool) -> Arm:
        """Choose an arm for one step. `arms` go from the costliest, the default, to PLAIN.

        Without `explore`, it takes the best known arm, and the step is not to be observed.
        """
        bucket = load.bit_length()
        stats = self._stats.get(bucket, {})
        known = {arm: stats[arm.name] for arm in arms if arm.name in stats}
        known = {arm: own for arm, own in known.items() if own.steps >= 1}
        if not explore:
            return _best_arm(known, default=arms[0])
        trial = self._trials.get(bucket)
        if PLAIN in known and _trails_plain_decoding(stats):
            trial = Trial(_arm_to_recover_with(arms, known), steps_left=1)
        elif trial is None or trial.steps_left == 0 or trial.arm not in arms:
            untried = [arm for arm in arms if arm not in known]
            # The cheapest first, so that its gains pay for trying the others.
            trial = Trial(untried[-1] if untried else self._explore(known), TRIAL_STEPS)
        self._trials[bucket] = trial
        return trial.arm

    def observe(self, arm: Arm, load: int, tokens: float, time: float) -> ArmStats:
        """Record the chosen arm's step, and return its statistics."""
        bucket = load.bit_length()
        step = ArmStats(steps=1, tokens=tokens / load, squares=(tokens / load) ** 2, time=time)
        self._unshared.setdefault(bucket, {}).setdefault(arm.name, ArmStats()).add(step)
        self._trials[bucket] = Trial(arm, self._trials[bucket].steps_left - 1)
        return self._add(bucket, arm.name, step)

    def forget(self, source: str) -> None:
        """Discount the arms that use a changed proposer, to the weight of two trials at most."""
        for stats in self._stats.values():
            for name, own in stats.items():
                if source in name.partition(":")[0].split("+"):
                    own.decay(min(2 * TRIAL_STEPS / own.steps, 1))

    def take_delta(self) -> dict[str, Any]:
        """Return its own steps since the last call. In plain passes, they compare across nodes."""
        unshared, self._unshared = self._unshared, {}
        return _to_json(unshared)

    def apply_delta(self, delta: dict[str, Any]) -> None:
        """Count the steps that another replica's `take_delta` returned."""
        for bucket, stats in _from_json(delta).items():
            for name, steps in stats.items():
                self._add(bucket, name, steps)

    def state(self) -> dict[str, Any]:
        return _to_json(self._stats)

    def restore(self, state: dict[str, Any]) -> None:
        self._stats = _from_json(state)

    def _add(self, bucket: int, name: str, steps: ArmStats) -> ArmStats:
        stats = self._stats.setdefault(bucket, {})
        for each in stats.values():
            each.decay((1 - 1 / HORIZON) ** steps.steps)
        stats.setdefault(name, ArmStats()).add(steps)
        return stats[name]

    @abstractmethod
    def _explore(self, known: dict[Arm, ArmStats]) -> Arm:
        """Choose the arm for the next trial, once all have been tried."""


class UcbTuner(Tuner):
    """UCBSpec: plays the arm with the highest upper confidence bound on tokens over time."""

    def _explore(self, known: dict[Arm, ArmStats]) -> Arm:
        radii = _confidence_radii(known)
        return max(known, key=lambda arm: known[arm].speed + radii[arm])


class Exp3Tuner(Tuner):
    """EXP3Spec: samples arms by their estimated losses.

    It assumes nothing of the traffic, and pays for that by trying slow arms more often.
    """

    MIN_WEIGHT = 0.02  # bounds the importance weight of one unlikely draw

    def __init__(self) -> None:
        super().__init__()
        self._random = random.Random(0)
        # Of the latest draw:
        self._arm: Arm | None = None
        self._probability = 1.0
        self._best_speed = 1.0

    def observe(self, arm: Arm, load: int, tokens: float, time: float) -> ArmStats:
        stats = super().observe(arm, load, tokens, time)
        if arm == self._arm:
            # The share of a mean step's time that the fastest arm would have saved.
            regret = (time - tokens / load / self._best_speed) * stats.steps / stats.time
            stats.loss += regret / self._probability / TRIAL_STEPS
        return stats

    def _explore(self, known: dict[Arm, ArmStats]) -> Arm:
        trials = max(sum(stats.steps for stats in known.values()) / TRIAL_STEPS, 1)
        learning_rate = math.sqrt(math.log(len(known)) / (trials * len(known)))
        least_loss = min(stats.loss for stats in known.values())
        weights = {
            arm: math.exp(learning_rate * (least_loss - stats.loss)) + self.MIN_WEIGHT
            for arm, stats in known.items()
        }
        (arm,) = self._random.choices(list(weights), list(weights.values()))
        self._arm = arm
        self._probability = weights[arm] / sum(weights.values())
        self._best_speed = max(stats.speed for stats in known.values())
        return arm


TUNERS: dict[str, type[Tuner]] = {"ucb": UcbTuner, "exp3": Exp3Tuner}


def _trails_plain_decoding(stats: StatsByName) -> bool:
    time = sum(each.time for each in stats.values())
    tokens = sum(each.tokens for each in stats.values())
    return tokens + SLACK_TOKENS < (1 - MAX_SLOWDOWN) * stats[PLAIN.name].speed * time


def _arm_to_recover_with(arms: Sequence[Arm], known: dict[Arm, ArmStats]) -> Arm:
    """Choose the fastest arm, once the cheapest that drafts has had a whole trial.

    Plain decoding never makes up a costly arm's loss, so exploration would not resume.
    """
    cheapest = arms[-2] if len(arms) > 1 else PLAIN
    if cheapest not in known or known[cheapest].steps < TRIAL_STEPS - 1:
        return cheapest
    return max(known, key=lambda arm: known[arm].speed)


def _best_arm(known: dict[Arm, ArmStats], default: Arm) -> Arm:
    """Choose by a lower confidence bound.

    A default that beats plain decoding stands until another arm is known to be better.
    """
    if default not in known and len(known) < 2:
        return default
    radii = _confidence_radii(known)
    if default in known and (PLAIN not in known or known[default].speed > known[PLAIN].speed):
        radii[default] = 0
    return max(known, key=lambda arm: known[arm].speed - radii[arm] / 2)


def _confidence_radii(known: dict[Arm, ArmStats]) -> dict[Arm, float]:
    """Estimate how far each arm's true speed may be from its measured one.

    Drafting arms all get the highest noise and speed of any arm, or one that began with a run of
    rejections would look sure to be bad. Plain decoding's tokens have no noise.
    """
    token_noise = max(MIN_TOKEN_NOISE, *(stats.token_noise for stats in known.values()))
    best_speed = max(stats.speed for stats in known.values())
    scale = best_speed * math.sqrt(math.log1p(sum(stats.steps for stats in known.values())))
    radii = {}
    for arm, stats in known.items():
        noise = token_noise + TIMING_NOISE if arm.sources else TIMING_NOISE
        radii[arm] = noise * scale / math.sqrt(stats.steps)
    return radii


def _to_json(by_bucket: StatsByBucket) -> dict[str, Any]:
    """Key the statistics by each bucket's least load, and then by the arm's name."""
    return {
        str(2 ** (bucket - 1)): {name: asdict(own) for name, own in stats.items()}
        for bucket, stats in by_bucket.items()
    }


def _from_json(state: dict[str, Any]) -> StatsByBucket:
    return {
        int(load).bit_length(): {name: ArmStats(**own) for name, own in stats.items()}
        for load, stats in state.items()
    }
