"""Grows draft trees from the sources, and cuts them to the rows that pay."""

from collections.abc import Callable, Sequence

from serving.drafters.mixer import Mixer
from serving.drafters.source import Opinion, Source
from serving.drafters.tree import Node, Tree


def _rank(node: Node) -> tuple[float, int]:
    """A child never outweighs its parent, so any number of best nodes form a tree."""
    return -node.weight, node.depth


def _within_grammar(node: Node, opinions: dict[str, Opinion]) -> dict[str, Opinion]:
    """A token that the reply's grammar forces needs no opinion, and one that it bans has none."""
    if not (grammar := node.job.grammar):
        return opinions
    place = node.job.tokens, node.branch
    if (forced := grammar.forced(*place)) is not None:
        return {"grammar": Opinion({forced: 1.0})}
    possible = grammar.possible(*place, {t for each in opinions.values() for t in each.chances})
    return {
        name: Opinion({t: c for t, c in each.chances.items() if t in possible}, each.grade)
        for name, each in opinions.items()
    }


def grow(
    trees: Sequence[Tree], sources: Sequence[Source], mixer: Mixer, rows: int, floor: float
) -> dict[Tree, list[Node]]:
    """Each tree's best nodes below the root: at most `rows - 1`, none lighter than `floor`."""
    best: dict[Tree, list[Node]] = {tree: [] for tree in trees}
    frontier = [(tree, tree.root) for tree in trees]
    while frontier:
        nodes = [node for _, node in frontier]
        proposals = {source.name: source.propose(nodes) for source in sources}
        for i, (tree, node) in enumerate(frontier):
            opinions = {name: opinion for name, row in proposals.items() if (opinion := row[i])}
            opinions = _within_grammar(node, opinions)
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
            kept.sort(key=_rank)
            del kept[rows - 1 :]
            # The last token that a request may have comes from the target, not from a draft.
            if depth + 1 < tree.job.remaining:
                bar = kept[-1].weight if len(kept) == rows - 1 else floor
                frontier += [(tree, n) for n in kept if n.depth == depth and n.weight > bar * 1.1]
    return best


def cut(
    best: dict[Tree, list[Node]], sure_tokens: int, seconds: Callable[[int, int], float]
) -> None:
    """Keeps the nodes, across the whole batch, that give the most expected tokens a second.

    `seconds(n, pairs)` is the length of a step whose n drafted rows attend to `pairs` slots in all.
    """
    ranked = sorted((node for nodes in best.values() for node in nodes), key=_rank)
    expected, fastest, count, pairs = float(sure_tokens), sure_tokens / seconds(0, 0), 0, 0
    for n, node in enumerate(ranked, 1):
        expected += node.weight
        pairs += node.job.computed
        if (speed := expected / seconds(n, pairs)) > fastest:
            fastest, count = speed, n
    chosen = set(ranked[:count])
    for tree, nodes in best.items():
        tree.keep([node for node in nodes if node in chosen])
