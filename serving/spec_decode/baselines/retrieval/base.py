"""A source that finds whole continuations at the root."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence

from serving.core.sequence import SequenceState
from serving.core.tree import Node
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import Proposal, Proposer

Continuations = Iterable[tuple[Sequence[int], float]]  # each with its weight


class RetrievalProposer(Proposer):
    """They form a trie, in which a token's chance is its share of the weight."""

    def __init__(self, ctx: ProposerContext) -> None:
        self.ctx = ctx
        self._tries: dict[SequenceState, dict[tuple[int, ...], dict[int, float]]] = {}

    @abstractmethod
    def continuations(self, seq: SequenceState) -> Continuations:
        """Of its tokens. One ends at any negative number."""

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        for seq in (node.seq for node in nodes if not node.depth):
            trie = self._tries[seq] = defaultdict(dict)
            for tokens, weight in self.continuations(seq):
                for depth, token in enumerate(tokens):
                    if token < 0:
                        break
                    following = trie[tuple(tokens[:depth])]
                    following[token] = following.get(token, 0) + weight
        return [self._proposal(node) for node in nodes]

    def release(self, seq: SequenceState) -> None:
        self._tries.pop(seq, None)

    def _proposal(self, node: Node) -> Proposal | None:
        if not (weights := self._tries.get(node.seq, {}).get(node.branch)):
            return None
        total = sum(weights.values()) / 0.95
        return Proposal({token: weight / total for token, weight in weights.items()}, node.depth)
