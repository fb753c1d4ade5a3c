"""The merged policy in C. It gives the same trees as merged_policy.py, which explains them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from serving.core.noise import seed_key
from serving.core.tree import CONTEXT, Node, Tree
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.cost_model import StepPrice
from serving.spec_decode.native import _drafting
from serving.spec_decode.native.proposers import NativeProposer
from serving.spec_decode.policy import GRAMMAR, Grown, Policy, within_grammar
from serving.spec_decode.proposer import Proposal, Proposer, StagedProposer, TrainedProposer


class ForestNodes:
    """A `NodeStore` that makes a native forest's nodes into `Node`s, once each and on demand."""

    def __init__(self, forest: _drafting.Forest, roots: list[Node]) -> None:
        self.forest = forest
        self._made = dict(enumerate(roots))

    def node(self, number: int) -> Node:
        node = self._made.get(number)
        if node is None:
            parent_number, token, weight, source = self.forest.describe(number)
            parent = self.node(parent_number)
            context = (*parent.context[1 - CONTEXT :], token)
            node = Node(parent.seq, context, parent, parent.depth + 1, weight, source)
            self._made[number] = node
        return node

    def rows(self, tree: int) -> list[Node]:
        return [self.node(number) for number in self.forest.rows(tree)]

    def nodes(self, tree: int) -> list[Node]:
        return [self.node(number) for number in self.forest.nodes(tree)]

    def root_proposals(self, tree: int) -> dict[str, Mapping[int, float]]:
        return {name: probs for name, (probs, *_) in self.forest.proposals(tree).items()}


class GrownForest(Mapping[Tree, list[Node]]):
    """Each tree's likeliest nodes. They stay in C unless they are read."""

    def __init__(self, trees: Sequence[Tree], store: ForestNodes) -> None:
        self.store = store
        self.numbers = {tree: number for number, tree in enumerate(trees)}

    def __getitem__(self, tree: Tree) -> list[Node]:
        return [self.store.node(number) for number in self.store.forest.best(self.numbers[tree])]

    def __iter__(self) -> Iterator[Tree]:
        return iter(self.numbers)

    def __len__(self) -> int:
        return len(self.numbers)


class NativeMergedPolicy(Policy):
    """Grows the whole batch's trees in one call, if every proposer is native.

    Otherwise it stops at each depth that a Python proposer or a grammar has a say in, and only the
    nodes that those are asked about become Python objects.
    """

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._calibrator = _drafting.Calibrator()
        self._grown: GrownForest | None = None  # in the latest step that drafted

    def grow(
        self, trees: Sequence[Tree], proposers: Sequence[Proposer], rows: int, floor: float
    ) -> Grown:
        natives = [each if isinstance(each, NativeProposer) else None for each in proposers]
        names = (*[each.name for each in proposers], GRAMMAR)
        roots = tuple([_root_of(tree, natives) for tree in trees])
        forest = _drafting.Forest(self._calibrator, names, roots, rows, floor, self.config.width)
        staged = [each for each in proposers if isinstance(each, StagedProposer)]
        in_python = [
            each
            for each, native in zip(proposers, natives, strict=True)
            if not native and each not in staged
        ]
        store = _grow_once(forest, trees, proposers, in_python)
        for head in [each for each in in_python if staged and isinstance(each, TrainedProposer)]:
            forest.remember_offers(proposers.index(head))
            in_python.remove(head)
        for proposer in staged:
            while _ask_staged(forest, trees, proposer, proposers.index(proposer), floor):
                forest.restart()
                store = _grow_once(forest, trees, proposers, in_python)
        for number, tree in enumerate(trees):
            tree.read_from(store, number)
        self._grown = GrownForest(trees, store)
        return self._grown

    def choose_rows(self, grown: Grown, sure_tokens: int, price: StepPrice | None) -> None:
        assert self._grown is grown
        forest = self._grown.store.forest
        if price:
            forest.cut(sure_tokens, price)
        for tree, layout in zip(grown, forest.lay_out(), strict=True):
            tree.set_rows(*layout)

    def observe(self, tree: Tree, emitted: list[int]) -> None:
        grown = self._grown
        if grown is not None and tree in grown.numbers:
            grown.store.forest.observe(grown.numbers[tree], emitted)

    def erase(self) -> None:
        self._grown = None

    def state(self) -> Any:
        return self._calibrator.state()

    def restore(self, state: Any) -> None:
        for weight in state:
            self._calibrator.set(*weight)


def _root_of(tree: Tree, natives: Sequence[NativeProposer | None]) -> _drafting.Root:
    seq = tree.seq
    temperature = seq.sampling.temperature
    return (
        tree.root.context,
        len(seq.tokens),
        seq.remaining,
        seq.computed,
        temperature,
        seed_key(seq.sampling.seed) if temperature else 0,
        tuple([proposer.source(seq) if proposer else () for proposer in natives]),
    )


def _grow_once(
    forest: _drafting.Forest,
    trees: Sequence[Tree],
    proposers: Sequence[Proposer],
    in_python: list[Proposer],
) -> ForestNodes:
    store = ForestNodes(forest, [tree.root for tree in trees])
    has_grammar = any(tree.seq.grammar for tree in trees)
    if in_python or has_grammar:
        _grow_with_python(store, proposers, in_python, has_grammar)
    forest.finish()
    return store


def _ask_staged(
    forest: _drafting.Forest,
    trees: Sequence[Tree],
    proposer: StagedProposer,
    slot: int,
    floor: float,
) -> bool:
    """Give the forest a staged proposer's next answers. Tell whether there were any."""
    numbers = {tree.seq: number for number, tree in enumerate(trees)}
    answers = proposer.answer(dict(zip(numbers, forest.open_nodes(slot), strict=True)), floor)
    for (seq, branch), each in answers.items():
        forest.remember(numbers[seq], branch, slot, each.probs, each.grade, each.votes)
    return bool(answers)


def _grow_with_python(
    store: ForestNodes, proposers: Sequence[Proposer], in_python: list[Proposer], has_grammar: bool
) -> None:
    """Grow the forest a depth at a time, for as long as Python has a part in it."""
    forest = store.forest
    in_python.sort(key=lambda proposer: proposer.cost)
    cheaper = {
        proposer: sum(1 << i for i, other in enumerate(proposers) if other.cost < proposer.cost)
        for proposer in in_python
    }
    end = math.inf if has_grammar else max(proposer.max_depth for proposer in in_python)
    depth = 0
    while depth < end and (frontier := forest.frontier()):
        numbers = {store.node(number): number for number in frontier}
        for proposer in in_python:
            if depth < proposer.max_depth:
                _ask(forest, numbers, proposer, proposers.index(proposer), cheaper[proposer])
        if has_grammar:
            _apply_grammars(forest, numbers, [*(each.name for each in proposers), GRAMMAR])
        forest.expand()
        depth += 1


def _ask(
    forest: _drafting.Forest, numbers: dict[Node, int], proposer: Proposer, slot: int, cheaper: int
) -> None:
    """Give the forest a proposer's proposals. `cheaper` is a bit mask of the cheaper proposers."""
    selected = proposer.select(list(numbers), partial(_uncertainty, forest, numbers, cheaper))
    if not selected:
        return
    for node, proposal in zip(selected, proposer.propose(selected), strict=True):
        if proposal:
            forest.offer(numbers[node], slot, proposal.probs, proposal.grade, proposal.votes)


def _uncertainty(
    forest: _drafting.Forest, numbers: dict[Node, int], cheaper: int, node: Node
) -> float:
    return 1 - forest.confidence(numbers[node], cheaper) if node in numbers else 1.0


def _apply_grammars(forest: _drafting.Forest, numbers: dict[Node, int], names: list[str]) -> None:
    for node, number in numbers.items():
        if node.seq.grammar is None:
            continue
        proposals = {
            name: Proposal(probs, grade, votes=votes)
            for name, (probs, grade, votes) in forest.proposals(number).items()
        }
        forest.withdraw(number)
        for name, each in within_grammar(node, proposals).items():
            forest.offer(number, names.index(name), each.probs, each.grade, each.votes)
