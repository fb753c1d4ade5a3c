from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

from serving.drafters.kit import Kit
from serving.drafters.source import Opinion, Source
from serving.drafters.tree import Node
from serving.engine.job import Job


class Bigrams(Source):
    name = "bigrams"

    def __init__(self, kit: Kit) -> None:
        self._width = kit.config.width
        self._counts: defaultdict[tuple[str, int], Counter[int]] = defaultdict(Counter)

    def propose(self, nodes: Sequence[Node]) -> list[Opinion | None]:
        return [self._opinion(node) for node in nodes]

    def learn(self, job: Job) -> None:
        for token, following in pairwise(job.tokens[job.prompt_length :]):
            self._counts[job.request.tenant, token][following] += 1

    def erase(self, tenant: str) -> None:
        for key in [key for key in self._counts if key[0] == tenant]:
            del self._counts[key]

    def _opinion(self, node: Node) -> Opinion | None:
        if not (counts := self._counts.get((node.job.request.tenant, node.token))):
            return None
        best = counts.most_common(self._width)
        return Opinion({token: count / (counts.total() + 1) for token, count in best})
