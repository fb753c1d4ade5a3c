"""The base of the proposers that look up whole continuations, once in each step."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence

from serving.core.sequence import SequenceState
from serving.core.tree import Node
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import Proposal, Proposer

TOTAL_PROB = 0.95  # of the tokens after a node. The rest is for one that was not retrieved

Continuations = Iterable[tuple[Sequence[int], float]]  # each one's tokens, and its weight
WeightedTrie = dict[tuple[int, ...], dict[int, float]]  # a branch -> each next token's weight


class RetrievalProposer(Proposer):
    """Merges continuations into a trie, where a token's probability is its share of the weight."""

    def __init__(self, ctx: ProposerContext) -> None:
        self.ctx = ctx
        self._tries: dict[SequenceState, WeightedTrie] = {}

    @abstractmethod
    def continuations(self, seq: SequenceState) -> Continuations:
        """Return what may follow the sequence's tokens. A negative token ends a continuation."""

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        for node in nodes:
            if node.depth == 0:
                self._tries[node.seq] = _build_trie(self.continuations(node.seq))
        return [self._proposal(node) for node in nodes]

    def release(self, seq: SequenceState) -> None:
        self._tries.pop(seq, None)

    def _proposal(self, node: Node) -> Proposal | None:
        weights = self._tries.get(node.seq, {}).get(node.branch)
        if not weights:
            return None
        total = sum(weights.values()) / TOTAL_PROB
        return Proposal({token: weight / total for token, weight in weights.items()}, node.depth)


def _build_trie(continuations: Continuations) -> WeightedTrie:
    trie: WeightedTrie = defaultdict(dict)
    for tokens, weight in continuations:
        for depth, token in enumerate(tokens):
            if token < 0:
                break
            weights = trie[tuple(tokens[:depth])]
            weights[token] = weights.get(token, 0) + weight
    return trie
