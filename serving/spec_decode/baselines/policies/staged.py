"""Speculation for the drafter itself, which must be one that reads only tokens."""

from collections.abc import Sequence

from serving.core.tree import Node
from serving.spec_decode.baselines.policies.tree_builder import TreeBuilder, TreePolicy
from serving.spec_decode.proposer import Proposer

PHRASE_LENGTH = 4

Phrase = list[Node]  # a chain's last node, and then guesses that are not in the tree


class StagedSpeculationPolicy(TreePolicy):
    """Lets the last proposer draft for the first (Staged Speculative Decoding).

    So one pass of the first can add several tokens to its chain. Each gets `width - 1`
    alternatives.
    """

    def explore(self, builder: TreeBuilder, proposers: Sequence[Proposer], budget: int) -> None:
        self._draft_chains(builder, proposers, self.config.width)

    def _draft_chains(
        self, builder: TreeBuilder, proposers: Sequence[Proposer], width: int
    ) -> list[Node]:
        """Draft a chain from each root, and return the chains' last nodes."""
        drafter, guesser = proposers[0], proposers[-1]
        phrases = [[root] for root in builder.roots]
        finished = []
        while phrases:
            proposed = builder.propose(drafter, [node for phrase in phrases for node in phrase])
            unfinished = []
            for phrase in phrases:
                last = phrase[0]
                for guess in phrase:  # as far as the drafter agrees with the guesses
                    if guess.token != last.token or not proposed[guess]:
                        break
                    last = builder.add_children(last, proposed[guess], width, drafter)[0]
                if phrase[0].depth < last.depth < self.config.depth:
                    unfinished.append(last)
                else:
                    finished.append(last)
            phrases = self._guess_phrases(builder, guesser, unfinished)
        return finished

    def _guess_phrases(
        self, builder: TreeBuilder, guesser: Proposer, nodes: list[Node]
    ) -> list[Phrase]:
        phrases = [[node] for node in nodes]
        growing = phrases
        for _ in range(PHRASE_LENGTH):
            growing = [phrase for phrase in growing if phrase[-1].depth + 1 < self.config.depth]
            proposed = builder.propose(guesser, [phrase[-1] for phrase in growing])
            growing = [phrase for phrase in growing if proposed[phrase[-1]]]
            for phrase in growing:
                token = next(iter(proposed[phrase[-1]]))
                phrase.append(phrase[-1].child(token, 1, guesser.name))
        return phrases


class OuroborosPolicy(StagedSpeculationPolicy):
    """Drafts one chain in stages, and extends it with `width` of the last proposer's phrases
    (Ouroboros)."""

    def explore(self, builder: TreeBuilder, proposers: Sequence[Proposer], budget: int) -> None:
        phrase_pool = proposers[-1]
        chain_ends = self._draft_chains(builder, proposers, width=1)
        phrase_starts = builder.expand(phrase_pool, chain_ends, self.config.width)
        builder.expand_levels(phrase_pool, phrase_starts, width=1, depth=PHRASE_LENGTH - 1)
