"""The promotion gate: decides whether a candidate beats the champion on held-out traces."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from scipy import special

from conf.schema import GateConfig
from training.data.replay_buffer import Example
from training.evaluation import AcceptanceEvaluator, evaluate

MIN_GAIN = 0.01  # in acceptance length; less is not worth a version


@dataclass(frozen=True)
class GateResult:
    candidate: float  # this and `champion` are mean acceptance lengths
    champion: float
    margin: float  # the gain that noise alone could explain; infinite with too few conversations
    conversations: int
    passed: bool

    def metrics(self) -> dict[str, float]:
        """Return the figures under their names in MLflow and in the status."""
        metrics = {
            "candidate_tokens_per_pass": self.candidate,
            "champion_tokens_per_pass": self.champion,
            "held_out_conversations": self.conversations,
            "promoted": int(self.passed),
        }
        if math.isfinite(self.margin):
            metrics["margin"] = self.margin
        return metrics


def run_gate(
    candidate: AcceptanceEvaluator,
    champion: AcceptanceEvaluator,
    eval_set: Iterable[Example],
    config: GateConfig,
) -> GateResult:
    """Compare the two acceptance lengths with a paired, one-sided t-test over conversations."""
    new, old = evaluate([candidate, champion], eval_set)
    count = len(new)
    if not count:
        return GateResult(1.0, 1.0, margin=math.inf, conversations=0, passed=False)
    gains = [after - before for after, before in zip(new, old, strict=True)]
    margin = math.inf
    if count >= config.min_conversations:
        standard_error = statistics.stdev(gains) / math.sqrt(count)
        critical_t = float(special.stdtrit(count - 1, config.confidence))
        margin = max(critical_t * standard_error, MIN_GAIN)
    return GateResult(
        candidate=statistics.fmean(new),
        champion=statistics.fmean(old),
        margin=margin,
        conversations=count,
        passed=statistics.fmean(gains) > margin,
    )
