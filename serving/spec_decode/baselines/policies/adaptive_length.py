"""When to stop drafting."""

import math
from collections.abc import Sequence

import numpy as np

from serving.core.tree import Node, Tree
from serving.spec_decode.baselines.policies.dynamic_trees import Eagle2Policy
from serving.spec_decode.baselines.policies.regressor import Regressor, Vector, unit
from serving.spec_decode.baselines.policies.tree_builder import TreeBuilder, TreePolicy
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import Proposer


class SwiftPolicy(TreePolicy):
    """SWIFT: a chain that ends once a token is less likely than `threshold`. The less sure a step
    is, the more alternatives it gets."""

    WIDTHS = ((0.95, 1), (0.8, 3), (0.5, 5), (0.0, 10))

    def explore(self, builder: TreeBuilder, sources: Sequence[Proposer], budget: int) -> None:
        tips = builder.roots
        for _ in range(self.config.depth):
            found, tips = builder.offers(sources[0], tips), []
            for node, offers in filter(lambda pair: pair[1], found.items()):
                sure = max(offers.values())
                width = min(next(n for least, n in self.WIDTHS if sure >= least), self.config.width)
                added = [builder.add(node, *each, sources[0]) for each in [*offers.items()][:width]]
                tips += added[:1] * (sure >= self.config.threshold)


class DynamicDepthPolicy(Eagle2Policy):
    """DDD: at a few depths, stops if the whole beam is less likely than `threshold`."""

    CHECKS = (5, 7, 9)

    def go_on(self, beam: list[Node], builder: TreeBuilder, budget: int) -> list[Node]:
        doubtful = sum(node.weight for node in beam) < self.config.threshold
        return [] if doubtful and beam[0].depth in self.CHECKS else beam


class LearnedLengthPolicy(TreePolicy):
    """A chain, with a network that learns from shared traffic where to end it."""

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._inputs: dict[Node, Vector] = {}  # of this step
        self._networks: dict[int, Regressor] = {}  # by the size of the input, which is a source's

    def erase(self) -> None:
        self._networks.clear()

    def predict(self, node: Node, inputs: Vector) -> float:
        self._inputs[node] = inputs
        return self._network(inputs)(inputs)

    def teach(self, node: Node, slope: float) -> None:
        if node.seq.request.shared and np.isfinite(inputs := self._inputs[node]).all():
            self._network(inputs).descend(inputs, slope)

    def _network(self, inputs: Vector) -> Regressor:
        if len(inputs) not in self._networks:
            self._networks[len(inputs)] = Regressor(len(inputs))
        return self._networks[len(inputs)]


class SpecDecPlusPlusPolicy(LearnedLengthPolicy):
    """SpecDec++: stops once the chance of a rejection so far passes `threshold`. Each token's is
    predicted from the drafter's state."""

    REJECTION_WEIGHT = 2.0

    def explore(self, builder: TreeBuilder, sources: Sequence[Proposer], budget: int) -> None:
        hopes, self._probs = dict.fromkeys(builder.roots, 1.0), dict[Node, float]()
        self._inputs.clear()

        def choose(level: list[Node]) -> list[Node]:
            (node,) = level
            assert node.parent is not None
            state = builder.proposals[node.parent].state
            own = min(max(node.weight / max(node.parent.weight, 1e-30), 1e-3), 1 - 1e-3)
            odds = math.log(own / (1 - own))
            inputs = np.append([] if state is None else unit(state.cpu().numpy()), odds / 4)
            odds += self.predict(node, inputs.astype(np.float32))
            self._probs[node] = 0.5 + math.tanh(odds / 2) / 2
            hopes[node] = hopes[node.parent] * self._probs[node]
            return level if 1 - hopes[node] <= self.config.threshold else []

        builder.by_level(sources[0], builder.roots, 1, self.config.depth, choose)

    def observe(self, tree: Tree, emitted: list[int]) -> None:
        for node, token in zip(tree.rows[1:], emitted, strict=False):
            prob = self._probs[node]
            self.teach(node, prob - 1 if node.token == token else self.REJECTION_WEIGHT * prob)


class AdaEaglePolicy(LearnedLengthPolicy):
    """AdaEAGLE: the length is predicted before drafting, from the newest token and the target's
    last state. Too short a draft counts as the worse mistake."""

    START, SHORTFALL_WEIGHT = 3.0, 3.0

    def explore(self, builder: TreeBuilder, sources: Sequence[Proposer], budget: int) -> None:
        ctx, roots, self.lengths = self.ctx, builder.roots, {}
        spans = [(root.seq, root.seq.computed - 1, root.seq.computed) for root in roots]
        states = ctx.target.spec.last_hidden_state(ctx.cache.features(*spans)).float().cpu().numpy()
        embeddings = ctx.target.embed([root.token for root in roots]).cpu().numpy()
        self._inputs.clear()
        for root, *parts in zip(roots, states, embeddings, strict=True):
            inputs = np.concatenate([unit(part) for part in parts])
            self.lengths[root.seq] = self.START + self.predict(root, inputs)

        def choose(level: list[Node]) -> list[Node]:
            return level if level[0].depth + 0.5 < self.lengths[level[0].seq] else []

        builder.by_level(sources[0], roots, 1, self.config.depth, choose)

    def observe(self, tree: Tree, emitted: list[int]) -> None:
        if tree.root in self._inputs:
            accepted = len(emitted) - 1
            due = accepted + (accepted == len(tree.rows) - 1)  # then one more might have been
            short = self.lengths[tree.seq] < min(due, self.config.depth)
            self.teach(tree.root, -1 if short else 1 / self.SHORTFALL_WEIGHT)
