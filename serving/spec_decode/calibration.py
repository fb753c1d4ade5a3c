"""Merges the sources' opinions into calibrated chances, so that they compete fairly for rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from serving.core.noise import gumbel, noise_key
from serving.core.tree import Node
from serving.spec_decode.proposer import Proposal

LEARNING_RATE = 0.25
FORGETTING = 0.9995  # of past gradients, so that the weights can follow a changing drafter

Feature = tuple[str, str, int]  # who had an opinion, what is described, its value


@dataclass(slots=True)
class Candidate:
    token: int
    source: str
    features: list[Feature]
    prob: float


class ProposalCalibrator:
    """An online softmax regression over the candidates and "none of them".

    With all weights zero it gives the mean of the sources' chances. It learns corrections for each
    source's confidence and grade, apart for each set of sources that had an opinion.
    """

    def __init__(self) -> None:
        self._weights: dict[Feature, float] = {}
        self._gradients: dict[Feature, float] = {}  # sums of squares, for AdaGrad

    def score(self, node: Node, proposals: dict[str, Proposal]) -> list[Candidate]:
        sampling = node.seq.sampling
        panel = "+".join(proposals) + ("~" if sampling.temperature else "")
        key = noise_key(sampling.seed, node.next_position) if sampling.temperature else None
        weight, candidates, unclaimed = self._weights.get, [], 1.0
        for token in {token for proposal in proposals.values() for token in proposal.probs}:
            features, total, surest, source = [], 0.0, 0.0, ""
            for name, proposal in proposals.items():
                prob = proposal.probs.get(token, 0.0)
                features.append((panel, name, _bucket(prob)))
                if prob:
                    features.append((panel, name + " grade", proposal.grade))
                    total += prob
                if prob > surest:
                    surest, source = prob, name
            mean = total / len(proposals)
            unclaimed -= mean
            logit = math.log(mean + 1e-9)
            if key is not None:  # the noise is known, and is as good as evidence
                noise = gumbel(key, token)
                logit += (noise - 0.58) * min(sampling.temperature, 1)
                features.append((panel, "noise", min(round(noise * 2), 12)))
            for feature in features:
                logit += weight(feature, 0.0)
            candidates.append(Candidate(token, source, features, math.exp(min(logit, 30))))
        normaliser = max(unclaimed, 0.005) + sum(candidate.prob for candidate in candidates)
        for candidate in candidates:
            candidate.prob /= normaliser
        return candidates

    def observe(self, candidates: Sequence[Candidate], token: int) -> None:
        for candidate in candidates:
            error = (candidate.token == token) - candidate.prob
            for feature in candidate.features:
                squares = self._gradients.get(feature, 1.0) * FORGETTING + error * error + 1e-3
                self._gradients[feature] = squares
                step = LEARNING_RATE * error / math.sqrt(squares)
                self._weights[feature] = self._weights.get(feature, 0.0) + step

    def state(self) -> list[Any]:
        return [[*key, weight, self._gradients[key]] for key, weight in self._weights.items()]

    def restore(self, state: list[Any]) -> None:
        for panel, what, value, weight, squares in state:
            self._weights[panel, what, value] = weight
            self._gradients[panel, what, value] = squares


def _bucket(prob: float) -> int:
    """Log-odds in unit steps, with a bucket of its own for a token that was not proposed."""
    if prob == 0:
        return -9
    return min(max(round(math.log(prob / (1.001 - prob))), -4), 4)
