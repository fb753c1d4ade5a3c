"""Drafts by copying: from the request itself, and from its tenant's past replies."""

import heapq
import math
import time
from collections import deque
from collections.abc import Iterable, Sequence

from serving.core.sequence import SequenceState
from serving.core.tree import CONTEXT, Node
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import Proposal, Proposer
from serving.spec_decode.proposers.suffix_index import SuffixIndex

Reply = tuple[list[int], list[int], float]  # the end of a prompt, the reply to it, and when


def lookup(indexes: Iterable[SuffixIndex], context: tuple[int, ...]) -> Proposal | None:
    """Interpolates the longest matches, each trusted by its length and by how well it agrees."""
    matches = [match for index in indexes for match in index.matches(context)]
    if not matches:
        return None
    matches.sort(key=lambda match: -match[0])
    probs: dict[int, float] = {}
    unclaimed = 1.0
    for length, counts in matches:
        share = unclaimed / (sum(counts.values()) + len(counts) * (0.3 + 3 / length))
        for token, count in counts.items():
            probs[token] = probs.get(token, 0.0) + share * count
            unclaimed -= share * count
        if unclaimed < 0.04:
            break
    length, counts = matches[0]
    best = heapq.nlargest(3, probs, key=probs.__getitem__)
    grade = 2 * length.bit_length() + (sum(counts.values()) > 1)
    return Proposal({token: probs[token] for token in best}, grade)


class RequestSuffixProposer(Proposer):
    name = "request"

    def __init__(self, ctx: ProposerContext) -> None:
        self._indexes: dict[
            SequenceState, tuple[SuffixIndex, int]
        ] = {}  # and where its tokens start

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        return [lookup([self._index(node.seq)], node.context) for node in nodes]

    def release(self, seq: SequenceState) -> None:
        self._indexes.pop(seq, None)

    def _index(self, seq: SequenceState) -> SuffixIndex:
        if seq not in self._indexes:
            index = SuffixIndex()
            if prediction := seq.request.prediction:  # as though it had answered this before
                index.extend(seq.request.prompt[-CONTEXT:], counted=False)
                index.extend(prediction)
            self._indexes[seq] = index, len(index.text)
        index, start = self._indexes[seq]
        if (read := len(index.text) - start) < len(seq.tokens):
            index.extend(seq.tokens[read:])
        return index


class History:
    """One tenant's replies, in two generations: when the newer fills, or has had half its life,
    the older is dropped."""

    def __init__(self, max_tokens: int, lifetime: float = math.inf) -> None:
        self._generation_tokens, self._generation_seconds = max_tokens // 2, lifetime / 2
        self.indexes: deque[SuffixIndex] = deque(maxlen=2)
        self._spans: deque[list[tuple[float, int, int, int]]] = deque(maxlen=2)

    def add(self, lead: list[int], reply: list[int], when: float | None = None) -> None:
        lead, when = lead[: self._generation_tokens], when or round(time.time())
        reply = reply[: self._generation_tokens - len(lead)]
        if (
            not self.indexes
            or len(self.indexes[-1].text) + len(lead) + len(reply) > self._generation_tokens
            or when - self._spans[-1][0][0] > self._generation_seconds
        ):
            self.indexes.append(SuffixIndex())
            self._spans.append([])
        index = self.indexes[-1]
        start = len(index.text)
        index.extend(lead, counted=False)
        index.extend(reply)
        self._spans[-1].append((when, start, start + len(lead), len(index.text)))

    def expire(self, before: float) -> None:
        while self._spans and self._spans[0][0][0] < before:
            del self.indexes[0], self._spans[0]

    def replies(self) -> list[Reply]:
        return [
            (index.text[start:middle].tolist(), index.text[middle:end].tolist(), when)
            for index, spans in zip(self.indexes, self._spans, strict=True)
            for when, start, middle, end in spans
        ]


class HistorySuffixProposer(Proposer):
    name = "history"

    def __init__(self, ctx: ProposerContext) -> None:
        self._max_tokens = ctx.config.history_tokens
        self._lifetime = ctx.retention
        self._tenants: dict[str, History] = {}

    @property
    def tokens(self) -> int:
        return sum(len(i.text) for history in self._tenants.values() for i in history.indexes)

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        histories = (self._tenants.get(node.seq.request.tenant) for node in nodes)
        return [
            lookup(history.indexes, node.context) if history else None
            for history, node in zip(histories, nodes, strict=True)
        ]

    def learn(self, seq: SequenceState) -> None:
        self.add(seq.request.tenant, seq.request.prompt, seq.tokens[seq.prompt_length :])

    def add(self, tenant: str, prompt: list[int], reply: list[int]) -> None:
        self._history(tenant).add(prompt[-CONTEXT // 2 :], reply)

    def erase(self, tenant: str) -> None:
        self._tenants.pop(tenant, None)

    def expire(self, before: float) -> None:
        for history in self._tenants.values():
            history.expire(before)

    def state(self) -> dict[str, list[Reply]]:
        return {tenant: history.replies() for tenant, history in self._tenants.items()}

    def restore(self, state: dict[str, list[Reply]]) -> None:
        for tenant, replies in state.items():
            for reply in replies:
                self._history(tenant).add(*reply)

    def _history(self, tenant: str) -> History:
        if tenant not in self._tenants:
            self._tenants[tenant] = History(self._max_tokens, self._lifetime)
        return self._tenants[tenant]
