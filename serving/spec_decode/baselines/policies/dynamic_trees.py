"""Trees whose shape follows one proposer's probabilities, anew in each step."""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from serving.core.sequence import SequenceState
from serving.core.tree import Node
from serving.spec_decode.baselines.policies.tree_builder import (
    RankedTokens,
    TreeBuilder,
    TreePolicy,
    conditional_prob,
)
from serving.spec_decode.policy import top_nodes
from serving.spec_decode.proposer import Proposer


class Eagle2Policy(TreePolicy):
    """Gives the `width` likeliest nodes of each level `width` children each (EAGLE-2).

    A width of 1 gives a chain, which many presets use.
    """

    def explore(self, builder: TreeBuilder, proposers: Sequence[Proposer], budget: int) -> None:
        width, depth = self.config.width, self.config.depth

        def select(level: list[Node]) -> list[Node]:
            beam = top_nodes(level, width)
            return beam if self.should_deepen(builder, beam, budget) else []

        builder.expand_levels(proposers[0], builder.roots, width=width, depth=depth, select=select)

    def should_deepen(self, builder: TreeBuilder, beam: list[Node], budget: int) -> bool:
        """Decide whether to expand the beam: the likeliest nodes of one tree's newest level."""
        return True


class BeamSearchPolicy(Eagle2Policy):
    """Runs a beam search, and verifies only the final beam's sequences (ReDrafter)."""

    def explore(self, builder: TreeBuilder, proposers: Sequence[Proposer], budget: int) -> None:
        super().explore(builder, proposers, budget)
        for root in builder.roots:
            nodes = builder.nodes(root)
            last_level = [node for node in nodes if node.depth == nodes[-1].depth]
            kept = set(top_nodes(last_level, self.config.width))
            for node in reversed(nodes):
                if node in kept and node.parent:
                    kept.add(node.parent)
            builder.keep_only(root, (node for node in nodes if node in kept))


class OptTreePolicy(Eagle2Policy):
    """Deepens while a level adds over `threshold` to the expected acceptance length (OPT-Tree)."""

    def should_deepen(self, builder: TreeBuilder, beam: list[Node], budget: int) -> bool:
        def expected_length(nodes: list[Node]) -> float:
            return sum(node.weight for node in top_nodes(nodes, budget))

        nodes = builder.nodes(beam[0])
        shallower = [node for node in nodes if node.depth < beam[0].depth]
        return expected_length(nodes) - expected_length(shallower) > self.config.threshold


class SpecExecPolicy(TreePolicy):
    """Finds the likeliest nodes by best-first search, `width` of them to a pass (SpecExec)."""

    def explore(self, builder: TreeBuilder, proposers: Sequence[Proposer], budget: int) -> None:
        width, depth = self.config.width, self.config.depth
        best: dict[SequenceState, list[Node]] = {root.seq: [] for root in builder.roots}
        expanded: set[Node] = set()
        frontier = builder.roots
        while frontier:
            for child in builder.expand(proposers[0], frontier, width):
                best[child.seq].append(child)
            expanded.update(frontier)
            best = {seq: top_nodes(nodes, budget) for seq, nodes in best.items()}
            frontier = []
            for nodes in best.values():
                unexpanded = [node for node in nodes if node not in expanded and node.depth < depth]
                frontier += unexpanded[:width]


class _Vacancy(NamedTuple):
    """A place for a node's next child. The likeliest to be reached sorts first."""

    negated_weight: float
    serial: int  # breaks ties
    parent: Node


class DySpecPolicy(TreePolicy):
    """Repeatedly fills the likeliest empty place, chosen before its token is known (DySpec).

    Each new node opens two more places: its first child, and its next sibling.
    """

    def explore(self, builder: TreeBuilder, proposers: Sequence[Proposer], budget: int) -> None:
        proposer = proposers[0]
        serials = itertools.count()
        heaps = {root: [_Vacancy(-1.0, next(serials), root)] for root in builder.roots}
        sizes: Counter[Node] = Counter()  # of each tree, by its root
        unused: dict[Node, RankedTokens] = {}  # the proposed tokens that are not yet children
        while growing := [root for root, heap in heaps.items() if heap and sizes[root] < budget]:
            vacancies = {root: heapq.heappop(heaps[root]) for root in growing}
            unasked = [each.parent for each in vacancies.values() if each.parent not in unused]
            unused |= builder.propose(proposer, unasked)
            for root, (negated_weight, _, parent) in vacancies.items():
                if not unused[parent]:
                    continue
                (child,) = builder.add_children(parent, unused[parent], 1, proposer)
                del unused[parent][child.token]
                sizes[root] += 1
                sibling = _Vacancy(negated_weight + child.weight, next(serials), parent)
                heapq.heappush(heaps[root], sibling)
                if child.depth < self.config.depth:
                    heapq.heappush(heaps[root], _Vacancy(-child.weight, next(serials), child))


class AdedPolicy(TreePolicy):
    """Runs Monte Carlo tree search with PUCT, and verifies the most visited nodes (ADED).

    A rollout's reward is its expected acceptance length.
    """

    ROLLOUTS = 48
    EXPLORATION = 4.0  # PUCT's constant

    def explore(self, builder: TreeBuilder, proposers: Sequence[Proposer], budget: int) -> None:
        proposer, width = proposers[0], self.config.width
        visits: Counter[Node] = Counter()
        rewards: defaultdict[Node, float] = defaultdict(float)
        children = {
            root: builder.add_children(root, ranked, width, proposer)
            for root, ranked in builder.propose(proposer, builder.roots).items()
        }

        def puct(node: Node) -> float:
            assert node.parent is not None
            scale = self.EXPLORATION * conditional_prob(node)
            bonus = scale * math.sqrt(visits[node.parent] + 1) / (1 + visits[node])
            return rewards[node] / max(visits[node], 1) + bonus

        def roll_out(root: Node) -> None:
            node, path = root, [root]
            while node.depth < self.config.depth:
                if node not in children:
                    children[node] = builder.expand(proposer, [node], width)
                if not children[node]:
                    break
                node = max(children[node], key=puct)
                path.append(node)
            visits.update(path)
            reward = sum(node.weight for node in path[1:])
            for node in path:
                rewards[node] += reward

        for root in builder.roots:
            for _ in range(self.ROLLOUTS):
                roll_out(root)
            visited = [node for node in builder.nodes(root) if visits[node]]
            visited.sort(key=lambda node: (-visits[node], node.depth))
            builder.keep_only(root, visited[:budget])
