"""Drafts by copying: from the request itself, and from its tenant's past replies."""

import heapq
from collections import deque
from collections.abc import Iterable, Sequence

from serving.drafters.source import Opinion, Source
from serving.drafters.suffix_index import SuffixIndex
from serving.drafters.tree import CONTEXT, Node
from serving.engine.job import Job

Reply = tuple[list[int], list[int]]  # the end of a prompt, and the reply to it


def consult(indexes: Iterable[SuffixIndex], context: tuple[int, ...]) -> Opinion | None:
    """Interpolates the longest matches, each trusted by its length and by how well it agrees."""
    matches = [match for index in indexes for match in index.matches(context)]
    if not matches:
        return None
    matches.sort(key=lambda match: -match[0])
    chances: dict[int, float] = {}
    unclaimed = 1.0
    for length, counts in matches:
        share = unclaimed / (sum(counts.values()) + len(counts) * (0.3 + 3 / length))
        for token, count in counts.items():
            chances[token] = chances.get(token, 0.0) + share * count
            unclaimed -= share * count
        if unclaimed < 0.04:
            break
    length, counts = matches[0]
    best = heapq.nlargest(3, chances, key=chances.__getitem__)
    grade = 2 * length.bit_length() + (sum(counts.values()) > 1)
    return Opinion({token: chances[token] for token in best}, grade)


class RequestSource(Source):
    name = "request"

    def __init__(self) -> None:
        self._indexes: dict[Job, SuffixIndex] = {}

    def propose(self, nodes: Sequence[Node]) -> list[Opinion | None]:
        return [consult([self._index(node.job)], node.context) for node in nodes]

    def release(self, job: Job) -> None:
        self._indexes.pop(job, None)

    def _index(self, job: Job) -> SuffixIndex:
        index = self._indexes.get(job) or self._indexes.setdefault(job, SuffixIndex())
        if len(index.text) < len(job.tokens):
            index.extend(job.tokens[len(index.text) :])
        return index


class History:
    """One tenant's replies, in two generations: when the newer fills, the older is dropped."""

    def __init__(self, max_tokens: int) -> None:
        self._generation_tokens = max_tokens // 2
        self.indexes = deque([SuffixIndex()], maxlen=2)
        self._spans: deque[list[tuple[int, int, int]]] = deque([[]], maxlen=2)

    def add(self, lead: list[int], reply: list[int]) -> None:
        lead = lead[: self._generation_tokens]
        reply = reply[: self._generation_tokens - len(lead)]
        if len(self.indexes[-1].text) + len(lead) + len(reply) > self._generation_tokens:
            self.indexes.append(SuffixIndex())
            self._spans.append([])
        index = self.indexes[-1]
        start = len(index.text)
        index.extend(lead, counted=False)
        index.extend(reply)
        self._spans[-1].append((start, start + len(lead), len(index.text)))

    def replies(self) -> list[Reply]:
        return [
            (index.text[start:middle].tolist(), index.text[middle:end].tolist())
            for index, spans in zip(self.indexes, self._spans, strict=True)
            for start, middle, end in spans
        ]


class HistorySource(Source):
    name = "history"

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._tenants: dict[str, History] = {}

    @property
    def tokens(self) -> int:
        return sum(len(i.text) for history in self._tenants.values() for i in history.indexes)

    def propose(self, nodes: Sequence[Node]) -> list[Opinion | None]:
        histories = (self._tenants.get(node.job.request.tenant) for node in nodes)
        return [
            consult(history.indexes, node.context) if history else None
            for history, node in zip(histories, nodes, strict=True)
        ]

    def release(self, job: Job) -> None:
        """Nothing is held for a job."""

    def learn(self, job: Job) -> None:
        lead = job.request.prompt[-CONTEXT // 2 :]
        self._history(job.request.tenant).add(lead, job.tokens[job.prompt_length :])

    def state(self) -> dict[str, list[Reply]]:
        return {tenant: history.replies() for tenant, history in self._tenants.items()}

    def restore(self, state: dict[str, list[Reply]]) -> None:
        for tenant, replies in state.items():
            for lead, reply in replies:
                self._history(tenant).add(lead, reply)

    def _history(self, tenant: str) -> History:
        if tenant not in self._tenants:
            self._tenants[tenant] = History(self._max_tokens)
        return self._tenants[tenant]
