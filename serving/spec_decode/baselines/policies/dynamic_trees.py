"""Trees whose shape follows one source's chances."""

import heapq
import math
from collections import Counter
from collections.abc import Sequence
from itertools import count

from serving.core.tree import Node
from serving.spec_decode.baselines.policies.tree_builder import (
    RankedTokens,
    TreeBuilder,
    TreePolicy,
)
from serving.spec_decode.policy import top_nodes
from serving.spec_decode.proposer import Proposer


class Eagle2Policy(TreePolicy):
    """EAGLE-2: the `width` heaviest nodes of each level get `width` children. One gives a chain."""

    def explore(self, builder: TreeBuilder, sources: Sequence[Proposer], budget: int) -> None:
        def choose(level: list[Node]) -> list[Node]:
            return self.go_on(top_nodes(level, self.config.width), builder, budget)

        builder.by_level(sources[0], builder.roots, self.config.width, self.config.depth, choose)

    def go_on(self, beam: list[Node], builder: TreeBuilder, budget: int) -> list[Node]:
        return beam


class BeamSearchPolicy(Eagle2Policy):
    """ReDrafter: a beam search, of which only the last beam's sequences are verified."""

    def explore(self, builder: TreeBuilder, sources: Sequence[Proposer], budget: int) -> None:
        super().explore(builder, sources, budget)
        for root in builder.roots:
            nodes = builder.nodes(root)
            kept = set(
                top_nodes((n for n in nodes if n.depth == nodes[-1].depth), self.config.width)
            )
            for node in reversed(nodes):
                if node in kept and node.parent:
                    kept.add(node.parent)
            builder.keep_only(root, (node for node in nodes if node in kept))


class OptTreePolicy(Eagle2Policy):
    """OPT-Tree: deepens while a level adds more than `threshold` to the expected tokens."""

    def go_on(self, beam: list[Node], builder: TreeBuilder, budget: int) -> list[Node]:
        nodes = builder.nodes(beam[0])
        before = [node for node in nodes if node.depth < beam[0].depth]
        new, old = (sum(n.weight for n in top_nodes(each, budget)) for each in (nodes, before))
        return beam if new - old > self.config.threshold else []


class SpecExecPolicy(TreePolicy):
    """SpecExec: a shortest-path search for the likeliest nodes, `width` of them to a pass."""

    def explore(self, builder: TreeBuilder, sources: Sequence[Proposer], budget: int) -> None:
        batch, done = builder.roots, set[Node]()
        while batch:
            builder.expand(sources[0], batch, self.config.width)
            done.update(batch)
            batch = []
            for root in builder.roots:
                best = top_nodes(builder.nodes(root), budget)
                open_ = [n for n in best if n not in done and n.depth < self.config.depth]
                batch += open_[: self.config.width]


class DySpecPolicy(TreePolicy):
    """DySpec: fills the likeliest empty place, which is chosen before its token is known. That
    opens two more: its first child, and its next sibling."""

    def explore(self, builder: TreeBuilder, sources: Sequence[Proposer], budget: int) -> None:
        order, offers = count(), dict[Node, RankedTokens]()
        heaps = [[(-1.0, next(order), root)] for root in builder.roots]
        sizes = [0] * len(heaps)
        while popped := {
            i: heapq.heappop(h) for i, h in enumerate(heaps) if h and sizes[i] < budget
        }:
            parents = [parent for _, _, parent in popped.values()]
            offers |= builder.offers(sources[0], [node for node in parents if node not in offers])
            for i, (minus_weight, _, parent) in popped.items():
                if left := offers[parent]:
                    token = next(iter(left))
                    child = builder.add(parent, token, left.pop(token), sources[0])
                    sizes[i] += 1
                    heapq.heappush(heaps[i], (minus_weight + child.weight, next(order), parent))
                    if child.depth < self.config.depth:
                        heapq.heappush(heaps[i], (-child.weight, next(order), child))


class AdedPolicy(TreePolicy):
    """ADED: Monte Carlo tree search by PUCT. A rollout earns its expected tokens,
    and the most visited nodes are verified."""

    ROLLOUTS, CURIOSITY = 48, 4.0

    def explore(self, builder: TreeBuilder, sources: Sequence[Proposer], budget: int) -> None:
        source, visits, earned = sources[0], Counter[Node](), dict[Node, float]()
        children: dict[Node, list[Node]] = {root: [] for root in builder.roots}
        for child in builder.expand(source, builder.roots, self.config.width):
            children[child.parent or child].append(child)

        def promise(node: Node) -> float:
            assert node.parent is not None
            prior = node.weight / max(node.parent.weight, 1e-30)
            bonus = self.CURIOSITY * prior * math.sqrt(visits[node.parent] + 1) / (1 + visits[node])
            return earned.get(node, 0) / max(visits[node], 1) + bonus

        for root in builder.roots:
            for _ in range(self.ROLLOUTS):
                path = [root]
                while (node := path[-1]).depth < self.config.depth:
                    if node not in children:
                        children[node] = builder.expand(source, [node], self.config.width)
                    if not children[node]:
                        break
                    path.append(max(children[node], key=promise))
                visits.update(path)
                for node in path:
                    earned[node] = earned.get(node, 0) + sum(each.weight for each in path[1:])
            visited = [node for node in builder.nodes(root) if visits[node]]
            builder.keep_only(root, sorted(visited, key=lambda n: (-visits[n], n.depth))[:budget])
