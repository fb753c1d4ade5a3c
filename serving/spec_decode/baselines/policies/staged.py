"""Speculation for the drafter itself, which must be one that reads only tokens."""

from collections.abc import Sequence

from serving.core.tree import Node
from serving.spec_decode.baselines.policies.tree_builder import TreeBuilder, TreePolicy
from serving.spec_decode.proposer import Proposer

PHRASE = 4


class StagedSpeculationPolicy(TreePolicy):
    """Staged drafting: the last source guesses what the first will say, so one of its passes can
    add several tokens to its chain. Each of those gets `width - 1` alternatives."""

    def explore(self, builder: TreeBuilder, sources: Sequence[Proposer], budget: int) -> None:
        self.chains(builder, sources[0], sources[-1], self.config.width)

    def chains(
        self, builder: TreeBuilder, drafter: Proposer, guesser: Proposer, width: int
    ) -> list[Node]:
        """Returns their ends."""
        runs, ends = [[root] for root in builder.roots], list[Node]()
        while runs:
            found, tips = (
                builder.offers(drafter, [node for run in runs for node in run]),
                list[Node](),
            )
            for run in runs:
                tip = run[0]
                for guess in run:
                    if guess.token != tip.token or not (offers := [*found[guess].items()]):
                        break
                    tip, *_ = (builder.add(tip, *each, drafter) for each in offers[:width])
                (tips if run[0].depth < tip.depth < self.config.depth else ends).append(tip)
            runs = self._guessed(builder, guesser, tips)
        return ends

    def _guessed(
        self, builder: TreeBuilder, guesser: Proposer, tips: list[Node]
    ) -> list[list[Node]]:
        """Each tip, and a phrase after it that is not in the tree yet."""
        runs = open_ = [[tip] for tip in tips]
        for _ in range(PHRASE):
            open_ = [run for run in open_ if run[-1].depth + 1 < self.config.depth]
            found = builder.offers(guesser, [run[-1] for run in open_])
            for run in (open_ := [run for run in open_ if found[run[-1]]]):
                run.append(run[-1].child(next(iter(found[run[-1]])), 1, guesser.name))
        return runs


class OuroborosPolicy(StagedSpeculationPolicy):
    """Ouroboros: the same for one chain, which is then lengthened by `width` phrases."""

    def explore(self, builder: TreeBuilder, sources: Sequence[Proposer], budget: int) -> None:
        pool, ends = sources[-1], self.chains(builder, sources[0], sources[-1], 1)
        builder.by_level(pool, builder.expand(pool, ends, self.config.width), 1, PHRASE - 1)
