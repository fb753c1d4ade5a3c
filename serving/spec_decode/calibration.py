"""Turns several proposers' proposals into calibrated probabilities, so that they compete fairly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from serving.core.noise import gumbel, noise_key
from serving.core.tree import Node
from serving.spec_decode.proposer import Proposal

LEARNING_RATE = 0.25
GRADIENT_DECAY = 0.9995  # of past gradients, so that the weights can follow a changing drafter
MEAN_NOISE = 0.58  # of the Gumbel distribution
MIN_OTHER_PROB = 0.005  # that the next token is none of the candidates
NOT_PROPOSED = -9  # the bucket of a token that a proposer did not offer

# A one-hot feature: the set of proposers that answered, what is described, and its value.
Feature = tuple[str, str, int]


@dataclass(slots=True)
class Candidate:
    """A token that at least one proposer offers after a node."""

    token: int
    source: str  # the proposer that gives it the highest probability
    features: list[Feature]
    prob: float


class ProposalCalibrator:
    """An online softmax regression over the candidates and "none of them".

    With all weights zero it gives the mean of the proposers' probabilities. It learns corrections
    for each proposer's confidence and grade, apart for each set of proposers that answered.
    """

    def __init__(self) -> None:
        self._weights: dict[Feature, float] = {}
        self._squared_gradients: dict[Feature, float] = {}  # for AdaGrad

    def score(self, node: Node, proposals: dict[str, Proposal]) -> list[Candidate]:
        """Estimate, for each proposed token, the probability that the target picks it."""
        sampling = node.seq.sampling
        answered = "+".join(proposals) + ("~" if sampling.temperature else "")
        key = noise_key(sampling.seed, node.next_position) if sampling.temperature else None
        candidates = []
        other_prob = 1.0
        total = 0.0
        tokens = {token for proposal in proposals.values() for token in proposal.probs}
        for token in sorted(tokens):  # so that ties do not depend on the order of the proposers
            candidate = _mean_candidate(token, proposals, answered)
            other_prob -= candidate.prob
            logit = math.log(candidate.prob + 1e-9)
            if key is not None:  # the target's noise is known, and is as good as evidence
                noise = gumbel(key, token)
                logit += (noise - MEAN_NOISE) * min(sampling.temperature, 1)
                candidate.features.append((answered, "noise", min(round(noise * 2), 12)))
            for feature in candidate.features:
                logit += self._weights.get(feature, 0.0)
            candidate.prob = math.exp(min(logit, 30))
            total += candidate.prob
            candidates.append(candidate)
        total += max(other_prob, MIN_OTHER_PROB)
        for candidate in candidates:
            candidate.prob /= total
        return candidates

    def observe(self, candidates: Sequence[Candidate], token: int) -> None:
        """Take one AdaGrad step, given the token that the target picked."""
        for candidate in candidates:
            error = float(candidate.token == token) - candidate.prob
            for feature in candidate.features:
                squares = self._squared_gradients.get(feature, 1.0) * GRADIENT_DECAY
                squares = self._squared_gradients[feature] = squares + error * error + 1e-3
                step = LEARNING_RATE * error / math.sqrt(squares)
                self._weights[feature] = self._weights.get(feature, 0.0) + step

    def state(self) -> list[Any]:
        return [
            [*feature, weight, self._squared_gradients[feature]]
            for feature, weight in self._weights.items()
        ]

    def restore(self, state: list[Any]) -> None:
        for answered, described, value, weight, squares in state:
            self._weights[answered, described, value] = weight
            self._squared_gradients[answered, described, value] = squares


def average_states(own: list[Any], other: list[Any]) -> list[Any]:
    """Return the entries of `own` that another replica's state changes.

    Each weight is averaged by its squared gradients, which measure the evidence behind it.
    """
    known = {tuple(feature): (weight, squares) for *feature, weight, squares in own}
    averaged = []
    for *feature, weight, squares in other:
        own_weight, own_squares = known.get(tuple(feature), (0.0, 0.0))
        mean = (weight * squares + own_weight * own_squares) / (squares + own_squares)
        averaged.append([*feature, mean, max(squares, own_squares)])
    return averaged


def _mean_candidate(token: int, proposals: dict[str, Proposal], answered: str) -> Candidate:
    """Describe a token by its features, and give it the mean of the proposers' probabilities."""
    features = []
    total = highest = 0.0
    source = ""
    for name, proposal in proposals.items():
        prob = proposal.probs.get(token, 0.0)
        features.append((answered, name, _bucket(prob)))
        if prob:
            features.append((answered, name + " grade", proposal.grade))
            total += prob * proposal.votes
        if prob > highest:
            highest, source = prob, name
    votes = sum(proposal.votes for proposal in proposals.values())
    return Candidate(token, source, features, total / votes)


def _bucket(prob: float) -> int:
    """Round a probability's log-odds to a whole number from -4 to 4."""
    if prob == 0:
        return NOT_PROPOSED
    return min(max(round(math.log(prob / (1.001 - prob))), -4), 4)
