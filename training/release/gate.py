"""The promotion gate: decides whether a candidate beats the champion on held-out traces."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from scipy import special

from conf.schema import GateConfig
from training.data.example import Example
from training.evaluation import Evaluator, acceptance_lengths, replay
from training.release.speed_model import StepCosts, speed_ups

MIN_GAIN = 0.01  # in acceptance length, or in speed over plain decoding; less is not worth a swap


@dataclass(frozen=True)
class Contender:
    evaluator: Evaluator
    costs: StepCosts


@dataclass(frozen=True)
class Comparison:
    """Two drafters' mean scores."""

    candidate: float
    other: float
    margin: float  # the gain that noise alone could explain; infinite with too few conversations

    @property
    def passed(self) -> bool:
        return self.candidate - self.other > self.margin


@dataclass(frozen=True)
class GateResult:
    acceptance: Comparison  # with the best version of the candidate's own kind
    speed: Comparison  # with the champion
    conversations: int
    promotes: bool

    def metrics(self) -> dict[str, float]:
        """Return the figures under their names in MLflow and in the status."""
        metrics = {
            "candidate_tokens_per_pass": self.acceptance.candidate,
            "champion_tokens_per_pass": self.acceptance.other,
            "candidate_speed_up": self.speed.candidate,
            "champion_speed_up": self.speed.other,
            "held_out_conversations": self.conversations,
            "promoted": int(self.promotes),
        }
        if math.isfinite(self.acceptance.margin):
            metrics["margin"] = self.acceptance.margin
        return metrics


def run_gate(
    candidate: Contender,
    parent: Contender,
    eval_set: Iterable[Example],
    config: GateConfig,
    champion: Contender | None = None,
) -> GateResult:
    """Judge a candidate against the version that it was trained from, and against the champion.

    `champion` is given if that is of another kind, and the candidate must then be faster. Against
    its own kind, it may also win by being accepted more, if it is no slower.
    """
    contenders = [candidate, parent, *([champion] if champion else [])]
    results = replay([each.evaluator for each in contenders], eval_set)
    lengths = acceptance_lengths(results[0])
    acceptance = compare(lengths, acceptance_lengths(results[1]), config)
    speed = compare(
        speed_ups(results[0], candidate.costs), speed_ups(results[-1], contenders[-1].costs), config
    )
    is_no_slower = speed.candidate > speed.other - MIN_GAIN
    promotes = speed.passed or (champion is None and acceptance.passed and is_no_slower)
    return GateResult(acceptance, speed, len(lengths), promotes)


def compare(new: Sequence[float], old: Sequence[float], config: GateConfig) -> Comparison:
    """Compare scores on the same conversations, with a paired, one-sided t-test."""
    if not new:
        return Comparison(1.0, 1.0, margin=math.inf)
    margin = math.inf
    if len(new) >= config.min_conversations:
        gains = [after - before for after, before in zip(new, old, strict=True)]
        standard_error = statistics.stdev(gains) / math.sqrt(len(gains))
        critical_t = float(special.stdtrit(len(gains) - 1, config.confidence))
        margin = max(critical_t * standard_error, MIN_GAIN)
    return Comparison(statistics.fmean(new), statistics.fmean(old), margin)
