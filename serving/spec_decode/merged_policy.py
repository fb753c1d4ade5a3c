"""The default policy: every source in one tree, by calibrated chances."""

from collections.abc import Sequence
from typing import Any

from serving.core.tree import Node, Tree
from serving.spec_decode.baselines.policies.tree_builder import Grown, Policy, rank, within_grammar
from serving.spec_decode.calibration import ProposalCalibrator
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import Proposal, Proposer


class MergedPolicy(Policy):
    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self.calibrator = ProposalCalibrator()

    def grow(
        self, trees: Sequence[Tree], sources: Sequence[Proposer], rows: int, floor: float
    ) -> Grown:
        return grow(trees, sources, self.calibrator, rows, floor)

    def observe(self, tree: Tree, emitted: list[int]) -> None:
        node = tree.root
        for token in emitted:
            self.calibrator.observe(node.candidates, token)
            children = [n for n in tree.grown if n.parent is node and n.token == token]
            if not children:
                return
            node = children[0]

    def state(self) -> Any:
        return self.calibrator.state()

    def restore(self, state: Any) -> None:
        self.calibrator.restore(state)


def _ask(source: Proposer, nodes: Sequence[Node]) -> list[Proposal | None]:
    for node, proposal in zip(nodes, proposals := source.propose(nodes), strict=True):
        if proposal and proposal.probs:
            node.doubt = min(node.doubt, 1 - max(proposal.probs.values()))
    return proposals


def grow(
    trees: Sequence[Tree],
    sources: Sequence[Proposer],
    calibrator: ProposalCalibrator,
    rows: int,
    floor: float,
) -> Grown:
    """Each tree's best nodes below the root: at most `rows - 1`, none lighter than `floor`."""
    best: Grown = {tree: [] for tree in trees}
    frontier = [(tree, tree.root) for tree in trees]
    while frontier:
        nodes = [node for _, node in frontier]
        by_source = {source.name: _ask(source, nodes) for source in sources}
        for i, (tree, node) in enumerate(frontier):
            proposals = {name: proposal for name, row in by_source.items() if (proposal := row[i])}
            proposals = within_grammar(node, proposals)
            node.candidates = calibrator.score(node, proposals)
            if node is tree.root:
                tree.guesses = {name: proposal.probs for name, proposal in proposals.items()}
            children = [
                node.child(candidate.token, candidate.prob, candidate.source)
                for candidate in node.candidates
                if node.weight * candidate.prob >= floor
            ]
            best[tree] += children
            tree.grown += children
        depth, frontier = nodes[0].depth + 1, []
        for tree, kept in best.items():
            kept.sort(key=rank)
            del kept[rows - 1 :]
            # The last token that a request may have comes from the target, not from a draft.
            if depth + 1 < tree.seq.remaining:
                bar = kept[-1].weight if len(kept) == rows - 1 else floor
                frontier += [(tree, n) for n in kept if n.depth == depth and n.weight > bar * 1.1]
    return best
