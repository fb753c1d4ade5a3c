"""A source that finds whole continuations at the root."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence

from serving.core.sequence import Job
from serving.core.tree import Node
from serving.spec_decode.context import Kit
from serving.spec_decode.proposer import Opinion, Source

Continuations = Iterable[tuple[Sequence[int], float]]  # each with its weight


class Retriever(Source):
    """They form a trie, in which a token's chance is its share of the weight."""

    def __init__(self, kit: Kit) -> None:
        self.kit = kit
        self._tries: dict[Job, dict[tuple[int, ...], dict[int, float]]] = {}

    @abstractmethod
    def continuations(self, job: Job) -> Continuations:
        """Of its tokens. One ends at any negative number."""

    def propose(self, nodes: Sequence[Node]) -> list[Opinion | None]:
        for job in (node.job for node in nodes if not node.depth):
            trie = self._tries[job] = defaultdict(dict)
            for tokens, weight in self.continuations(job):
                for depth, token in enumerate(tokens):
                    if token < 0:
                        break
                    following = trie[tuple(tokens[:depth])]
                    following[token] = following.get(token, 0) + weight
        return [self._opinion(node) for node in nodes]

    def release(self, job: Job) -> None:
        self._tries.pop(job, None)

    def _opinion(self, node: Node) -> Opinion | None:
        if not (weights := self._tries.get(node.job, {}).get(node.branch)):
            return None
        total = sum(weights.values()) / 0.95
        return Opinion({token: weight / total for token, weight in weights.items()}, node.depth)
