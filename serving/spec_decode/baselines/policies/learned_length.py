"""Chains whose length comes from a tiny network, which learns as the engine runs."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from serving.core.sequence import SequenceState
from serving.core.tree import Node, Tree
from serving.spec_decode.baselines.policies.tree_builder import (
    TreeBuilder,
    TreePolicy,
    conditional_prob,
)
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import Proposer

Vector = NDArray[np.float32]


class OnlineRegressor:
    """An MLP with one hidden layer and one output, trained by SGD. It starts by predicting 0."""

    HIDDEN_SIZE = 32
    LEARNING_RATE = 0.03

    def __init__(self, input_size: int) -> None:
        rng = np.random.default_rng(0)
        self._hidden_weight = rng.standard_normal((self.HIDDEN_SIZE, input_size), np.float32)
        self._output_weight = np.zeros(self.HIDDEN_SIZE, np.float32)
        self._bias = 0.0

    def __call__(self, x: Vector) -> float:
        return float(self._output_weight @ np.tanh(self._hidden_weight @ x)) + self._bias

    def update(self, x: Vector, gradient: float) -> None:
        """Take one step, given the loss's gradient with respect to the output."""
        hidden = np.tanh(self._hidden_weight @ x)
        step = self.LEARNING_RATE * gradient
        self._hidden_weight -= np.outer(step * self._output_weight * (1 - hidden**2), x)
        self._output_weight -= step * hidden / 4
        self._bias -= step


class LearnedLengthPolicy(TreePolicy):
    """Holds the network. All tenants use it, so it learns only from requests that are shared."""

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._inputs: dict[Node, Vector] = {}  # of this step's predictions
        # By the input's size, which depends on the proposer.
        self._regressors: dict[int, OnlineRegressor] = {}

    def erase(self) -> None:
        self._regressors.clear()

    def _predict(self, node: Node, inputs: Vector) -> float:
        self._inputs[node] = inputs
        return self._regressor_for(inputs)(inputs)

    def _update(self, node: Node, gradient: float) -> None:
        """Train on the prediction that was made for a node."""
        inputs = self._inputs[node]
        if node.seq.request.shared and np.isfinite(inputs).all():
            self._regressor_for(inputs).update(inputs, gradient)

    def _regressor_for(self, inputs: Vector) -> OnlineRegressor:
        if len(inputs) not in self._regressors:
            self._regressors[len(inputs)] = OnlineRegressor(len(inputs))
        return self._regressors[len(inputs)]


class SpecDecPlusPlusPolicy(LearnedLengthPolicy):
    """Stops once the probability of a rejection so far passes `threshold` (SpecDec++).

    Each token's acceptance is predicted from the drafter's hidden state, as a correction to the
    drafter's own log-odds.
    """

    REJECTION_WEIGHT = 2.0  # in the cross-entropy loss

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._acceptance: dict[Node, float] = {}  # predicted, for each of this step's tokens

    def explore(self, builder: TreeBuilder, proposers: Sequence[Proposer], budget: int) -> None:
        self._inputs.clear()
        self._acceptance.clear()
        chain_probs = {root.seq: 1.0 for root in builder.roots}  # that every token is accepted

        def select(level: list[Node]) -> list[Node]:
            (node,) = level
            self._acceptance[node] = self._predict_acceptance(builder, node)
            chain_probs[node.seq] *= self._acceptance[node]
            return level if 1 - chain_probs[node.seq] <= self.config.threshold else []

        depth = self.config.depth
        builder.expand_levels(proposers[0], builder.roots, width=1, depth=depth, select=select)

    def observe(self, tree: Tree, emitted: list[int]) -> None:
        for node, token in zip(tree.rows[1:], emitted, strict=False):
            prob = self._acceptance[node]
            self._update(node, prob - 1 if node.token == token else self.REJECTION_WEIGHT * prob)

    def _predict_acceptance(self, builder: TreeBuilder, node: Node) -> float:
        assert node.parent is not None
        draft_prob = min(max(conditional_prob(node), 1e-3), 1 - 1e-3)
        logit = math.log(draft_prob / (1 - draft_prob))
        state = builder.proposals[node.parent].state
        features = np.empty(0) if state is None else _normalise(state.cpu().numpy())
        logit += self._predict(node, np.append(features, logit / 4).astype(np.float32))
        return 0.5 + math.tanh(logit / 2) / 2  # the sigmoid, with no overflow


class AdaEaglePolicy(LearnedLengthPolicy):
    """Predicts the chain's length before drafting (AdaEAGLE).

    The inputs are the newest token's embedding and the target's last hidden state.
    """

    INITIAL_LENGTH = 3.0
    SHORTFALL_WEIGHT = 3.0  # how much worse too short a draft is than too long a one

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._lengths: dict[SequenceState, float] = {}  # predicted for this step

    def explore(self, builder: TreeBuilder, proposers: Sequence[Proposer], budget: int) -> None:
        self._predict_lengths(builder.roots)

        def select(level: list[Node]) -> list[Node]:
            (node,) = level
            return level if node.depth + 0.5 < self._lengths[node.seq] else []

        depth = self.config.depth
        builder.expand_levels(proposers[0], builder.roots, width=1, depth=depth, select=select)

    def observe(self, tree: Tree, emitted: list[int]) -> None:
        if tree.root not in self._inputs:
            return
        best_length = len(emitted) - 1
        if best_length == len(tree.rows) - 1:  # all were accepted, so one more might have been
            best_length += 1
        too_short = self._lengths[tree.seq] < min(best_length, self.config.depth)
        self._update(tree.root, -1 if too_short else 1 / self.SHORTFALL_WEIGHT)

    def _predict_lengths(self, roots: list[Node]) -> None:
        target = self.ctx.target
        spans = [(root.seq, root.seq.computed - 1, root.seq.computed) for root in roots]
        features = self.ctx.cache.features(*spans)
        states = target.spec.last_hidden_state(features).float().cpu().numpy()
        embeddings = target.embed([root.token for root in roots]).cpu().numpy()
        self._inputs.clear()
        self._lengths.clear()
        for root, state, embedding in zip(roots, states, embeddings, strict=True):
            inputs = np.concatenate([_normalise(state), _normalise(embedding)])
            self._lengths[root.seq] = self.INITIAL_LENGTH + self._predict(root, inputs)


def _normalise(vector: Vector) -> Vector:
    """Scale a vector to unit length.

    It is clipped first, as a few of a model's features are a hundred times the size of the others.
    """
    clipped = np.clip(vector / (np.median(np.abs(vector)) + 1e-9), -4, 4)
    return clipped / np.float32(np.linalg.norm(clipped) + 1e-9)
