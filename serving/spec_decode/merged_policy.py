"""The default policy: every source in one tree, by calibrated chances."""

from collections.abc import Sequence
from typing import Any

from serving.core.tree import Node, Tree
from serving.spec_decode.calibration import Mixer
from serving.spec_decode.context import Kit
from serving.spec_decode.policy import Grown, Policy, rank, within_grammar
from serving.spec_decode.proposer import Opinion, Source


class Merged(Policy):
    def __init__(self, kit: Kit) -> None:
        super().__init__(kit)
        self.mixer = Mixer()

    def grow(
        self, trees: Sequence[Tree], sources: Sequence[Source], rows: int, floor: float
    ) -> Grown:
        return grow(trees, sources, self.mixer, rows, floor)

    def observe(self, tree: Tree, emitted: list[int]) -> None:
        node = tree.root
        for token in emitted:
            self.mixer.observe(node.candidates, token)
            children = [n for n in tree.grown if n.parent is node and n.token == token]
            if not children:
                return
            node = children[0]

    def state(self) -> Any:
        return self.mixer.state()

    def restore(self, state: Any) -> None:
        self.mixer.restore(state)


def _ask(source: Source, nodes: Sequence[Node]) -> list[Opinion | None]:
    for node, opinion in zip(nodes, opinions := source.propose(nodes), strict=True):
        if opinion and opinion.chances:
            node.doubt = min(node.doubt, 1 - max(opinion.chances.values()))
    return opinions


def grow(
    trees: Sequence[Tree], sources: Sequence[Source], mixer: Mixer, rows: int, floor: float
) -> Grown:
    """Each tree's best nodes below the root: at most `rows - 1`, none lighter than `floor`."""
    best: Grown = {tree: [] for tree in trees}
    frontier = [(tree, tree.root) for tree in trees]
    while frontier:
        nodes = [node for _, node in frontier]
        proposals = {source.name: _ask(source, nodes) for source in sources}
        for i, (tree, node) in enumerate(frontier):
            opinions = {name: opinion for name, row in proposals.items() if (opinion := row[i])}
            opinions = within_grammar(node, opinions)
            node.candidates = mixer.score(node, opinions)
            if node is tree.root:
                tree.guesses = {name: opinion.chances for name, opinion in opinions.items()}
            children = [
                node.child(candidate.token, candidate.chance, candidate.source)
                for candidate in node.candidates
                if node.weight * candidate.chance >= floor
            ]
            best[tree] += children
            tree.grown += children
        depth, frontier = nodes[0].depth + 1, []
        for tree, kept in best.items():
            kept.sort(key=rank)
            del kept[rows - 1 :]
            # The last token that a request may have comes from the target, not from a draft.
            if depth + 1 < tree.job.remaining:
                bar = kept[-1].weight if len(kept) == rows - 1 else floor
                frontier += [(tree, n) for n in kept if n.depth == depth and n.weight > bar * 1.1]
    return best
