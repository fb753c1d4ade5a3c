"""The default policy: every proposer's tokens in one tree, weighted by calibrated probabilities."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from serving.core.sequence import SequenceState
from serving.core.tree import Node, Tree
from serving.spec_decode.calibration import Candidate, ProposalCalibrator
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.policy import Grown, Policy, top_nodes, within_grammar
from serving.spec_decode.proposer import (
    OpenNode,
    Proposal,
    Proposer,
    StagedAnswers,
    StagedProposer,
    TrainedProposer,
)

# A node is expanded only if it outweighs the least that a child would need by this factor.
EXPANSION_MARGIN = 1.1

Answers = dict[Proposer, dict[Node, Proposal | None]]


class MergedPolicy(Policy):
    """Grows all trees one depth at a time, and keeps each one's likeliest nodes."""

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self.calibrator = ProposalCalibrator()
        self._candidates: dict[Node, list[Candidate]] = {}  # after each node of this step
        # This step's answers, of the proposers that are not asked again when a tree is regrown.
        self._remembered: dict[Proposer, StagedAnswers] = {}

    def grow(
        self, trees: Sequence[Tree], proposers: Sequence[Proposer], rows: int, floor: float
    ) -> Grown:
        self._remembered = {each: {} for each in proposers if isinstance(each, StagedProposer)}
        grown, answers_so_far = self._grow_once(trees, proposers, rows, floor)
        for proposer in proposers:
            if isinstance(proposer, TrainedProposer):
                self._remembered.setdefault(proposer, answers_so_far[proposer])
        for proposer in proposers:
            if not isinstance(proposer, StagedProposer):
                continue
            known = self._remembered[proposer]
            while answers := proposer.answer(self._open_nodes(trees, known), floor):
                known.update(answers)
                grown, _ = self._grow_once(trees, proposers, rows, floor)
        return grown

    def observe(self, tree: Tree, emitted: list[int]) -> None:
        node: Node | None = tree.root
        for token in emitted:
            if node is None:
                return
            self.calibrator.observe(self._candidates.get(node, []), token)
            node = tree.child(node, token)

    def erase(self) -> None:
        self._candidates.clear()
        self._remembered.clear()

    def state(self) -> Any:
        return self.calibrator.state()

    def restore(self, state: Any) -> None:
        self.calibrator.restore(state)

    def _grow_once(
        self, trees: Sequence[Tree], proposers: Sequence[Proposer], rows: int, floor: float
    ) -> tuple[Grown, dict[Proposer, StagedAnswers]]:
        """Grow the trees from their roots. Also return all that each proposer answered."""
        self._candidates.clear()
        answered: dict[Proposer, StagedAnswers] = {proposer: {} for proposer in proposers}
        for tree in trees:
            tree.prune_to([])
        best: dict[Tree, list[Node]] = {tree: [] for tree in trees}
        frontier = {tree.root: tree for tree in trees}
        depth = 0
        while frontier:
            answers = self._collect_answers(proposers, list(frontier))
            for node, tree in frontier.items():
                best[tree] += self._expand(tree, node, _proposals_after(node, answers), floor)
                for proposer, own in answers.items():
                    if proposal := own.get(node):
                        answered[proposer][node.seq, node.branch] = proposal
            depth += 1
            frontier = {}
            for tree in trees:
                kept = best[tree] = top_nodes(best[tree], rows - 1)
                least = kept[-1].weight if len(kept) == rows - 1 else floor
                for node in kept:
                    promising = node.depth == depth and node.weight > least * EXPANSION_MARGIN
                    if promising and node.can_expand:
                        frontier[node] = tree
        return best, answered

    def _open_nodes(
        self, trees: Sequence[Tree], known: StagedAnswers
    ) -> dict[SequenceState, list[OpenNode]]:
        """List each tree's expanded nodes that lack a staged proposer's answer."""
        found: dict[SequenceState, list[OpenNode]] = {tree.seq: [] for tree in trees}
        for node, candidates in self._candidates.items():
            if (node.seq, node.branch) not in known:
                found[node.seq].append((node.branch, node.weight, _uncertainty_of(candidates)))
        return found

    def _expand(
        self, tree: Tree, node: Node, proposals: dict[str, Proposal], floor: float
    ) -> list[Node]:
        """Add the children of a node that would weigh at least `floor`."""
        proposals = within_grammar(node, proposals)
        if node is tree.root:
            tree.root_proposals = {name: each.probs for name, each in proposals.items()}
        candidates = self._candidates[node] = self.calibrator.score(node, proposals)
        return [
            tree.add(node, candidate.token, candidate.prob, candidate.source)
            for candidate in candidates
            if node.weight * candidate.prob >= floor
        ]

    def _collect_answers(self, proposers: Sequence[Proposer], nodes: list[Node]) -> Answers:
        """Ask the proposers, cheapest first."""
        answers: Answers = {proposer: {} for proposer in proposers}
        for proposer in sorted(proposers, key=lambda proposer: proposer.cost):
            if proposer in self._remembered:
                known = self._remembered[proposer]
                answers[proposer] = {node: known.get((node.seq, node.branch)) for node in nodes}
                continue
            cheaper = {each: own for each, own in answers.items() if each.cost < proposer.cost}
            selected: Sequence[Node] = []
            if nodes[0].depth < proposer.max_depth:
                selected = proposer.select(nodes, partial(self._uncertainty, cheaper))
            proposals = proposer.propose(selected) if selected else []
            answers[proposer] = dict(zip(selected, proposals, strict=True))
        return answers

    def _uncertainty(self, answers: Answers, node: Node) -> float:
        return _uncertainty_of(self.calibrator.score(node, _proposals_after(node, answers)))


def _uncertainty_of(candidates: Sequence[Candidate]) -> float:
    """Return the chance that the likeliest candidate is wrong."""
    return 1 - max((candidate.prob for candidate in candidates), default=0.0)


def _proposals_after(node: Node, answers: Answers) -> dict[str, Proposal]:
    return {each.name: proposal for each, own in answers.items() if (proposal := own.get(node))}
