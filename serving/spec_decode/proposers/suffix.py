"""Suffix decoding: drafts by copying from the request, and from its tenant's past replies."""

import heapq
import math
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from datastore.records import drop_tenant, evict_idle_scopes
from serving.core.sequence import SequenceState
from serving.core.tree import CONTEXT, Node
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import Proposal, Proposer
from serving.spec_decode.proposers.suffix_index import SuffixIndex, TextIndex

MAX_TOKENS = 3  # in a proposal
MIN_UNCLAIMED = 0.04  # shorter matches are ignored once longer ones leave less probability
# Of one request, in one step. A longer prompt takes several steps, so that none of them stalls.
MAX_INDEXED_TOKENS = 4096

Reply = tuple[list[int], list[int], float]  # the end of a prompt, the reply to it, and its time


def lookup(indexes: Iterable[TextIndex], context: tuple[int, ...]) -> Proposal | None:
    """Interpolate what followed each matching suffix, the longest first, as in Witten-Bell.

    A match leaves more probability to shorter ones if it is short, or had many successors.
    """
    matches = [match for index in indexes for match in index.matches(context)]
    if not matches:
        return None
    matches.sort(key=lambda match: -match[0])
    probs: dict[int, float] = {}
    unclaimed = 1.0
    for length, counts in matches:
        escape_count = len(counts) * (0.3 + 3 / length)
        per_count = unclaimed / (sum(counts.values()) + escape_count)
        for token, count in counts.items():
            probs[token] = probs.get(token, 0.0) + per_count * count
            unclaimed -= per_count * count
        if unclaimed < MIN_UNCLAIMED:
            break
    longest, counts = matches[0]
    grade = 2 * longest.bit_length()
    if sum(counts.values()) > 1:
        grade += 1
    best = heapq.nlargest(MAX_TOKENS, probs, key=probs.__getitem__)
    return Proposal({token: probs[token] for token in best}, grade)


class RequestSuffixProposer(Proposer):
    """Copies from a request's own prompt and reply, and from the client's predicted output."""

    name = "request"
    index_class: type[TextIndex] = SuffixIndex

    def __init__(self, ctx: ProposerContext) -> None:
        self._indexes: dict[SequenceState, TextIndex] = {}

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        return [lookup([self._index_for(node)], node.context) for node in nodes]

    def release(self, seq: SequenceState) -> None:
        self._indexes.pop(seq, None)

    def _index_for(self, node: Node) -> TextIndex:
        if node.depth > 0 and node.seq in self._indexes:
            return self._indexes[node.seq]
        return self._updated_index(node.seq)

    def _updated_index(self, seq: SequenceState) -> TextIndex:
        """Add a step's share of the text that a sequence's index lacks, and return the index."""
        index = self._indexes.get(seq)
        if index is None:
            index = self._indexes[seq] = self.index_class()
        start, room = len(index), MAX_INDEXED_TOKENS
        if prediction := seq.request.prediction:  # as though this prompt had had that reply before
            prompt_end = seq.request.prompt[-CONTEXT:]
            if not index:
                index.extend(prompt_end, counted=False)
            start = len(index) - len(prompt_end)
            predicted = prediction[start : start + room]
            index.extend(predicted)
            start = max(start - len(prediction), 0)
            room -= len(predicted)
        index.extend(seq.tokens[start : start + room])
        return index


class ReplySpan(NamedTuple):
    """Where one reply, and the end of its prompt, lie in an index's text."""

    time: float
    prompt_start: int
    reply_start: int
    end: int


@dataclass
class Generation:
    started_at: float
    index: TextIndex
    spans: list[ReplySpan] = field(default_factory=list)


class History:
    """One tenant's replies, bounded in size and in age.

    A suffix index cannot drop a reply, so there are two generations of them. When the newer one
    is full, or has had half the lifetime, the older is dropped and a new one begun.
    """

    def __init__(
        self,
        max_tokens: int,
        lifetime: float = math.inf,
        index_class: type[TextIndex] = SuffixIndex,
    ) -> None:
        self._index_class = index_class
        self._generation_tokens = max_tokens // 2
        self._generation_seconds = lifetime / 2
        self._generations: deque[Generation] = deque(maxlen=2)

    @property
    def indexes(self) -> tuple[TextIndex, ...]:
        return tuple([generation.index for generation in self._generations])

    @property
    def tokens(self) -> int:
        return sum(len(generation.index) for generation in self._generations)

    def add(self, prompt_end: list[int], reply: list[int], when: float | None = None) -> None:
        """Index a reply. The end of its prompt is only context for its first tokens."""
        when = when or round(time.time())
        prompt_end = prompt_end[: self._generation_tokens]
        reply = reply[: self._generation_tokens - len(prompt_end)]
        if not self._has_room(len(prompt_end) + len(reply), when):
            self._generations.append(Generation(when, self._index_class()))
        newest = self._generations[-1]
        start = len(newest.index)
        newest.index.extend(prompt_end, counted=False)
        newest.index.extend(reply)
        newest.spans.append(ReplySpan(when, start, start + len(prompt_end), len(newest.index)))

    def expire(self, before: float) -> None:
        """Drop each generation that holds a reply from before this Unix time."""
        while self._generations and self._generations[0].started_at < before:
            self._generations.popleft()

    def replies(self) -> list[Reply]:
        replies = []
        for generation in self._generations:
            index = generation.index
            for span in generation.spans:
                prompt_end = index.tokens(span.prompt_start, span.reply_start)
                replies.append((prompt_end, index.tokens(span.reply_start, span.end), span.time))
        return replies

    def _has_room(self, tokens: int, when: float) -> bool:
        if not self._generations:
            return False
        newest = self._generations[-1]
        fits = len(newest.index) + tokens <= self._generation_tokens
        return fits and when - newest.started_at <= self._generation_seconds


class HistorySuffixProposer(Proposer):
    """Copies from the past replies of the request's own tenant."""

    name = "history"
    index_class: type[TextIndex] = SuffixIndex

    def __init__(self, ctx: ProposerContext) -> None:
        self._max_tokens = ctx.config.history_tokens
        self._total_tokens = ctx.config.history_tokens * ctx.config.full_indexes
        self._lifetime = ctx.retention
        self._scopes: dict[str, History] = {}

    @property
    def tokens(self) -> int:
        return sum(history.tokens for history in self._scopes.values())

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        histories = (self._scopes.get(node.seq.request.scope) for node in nodes)
        return [
            lookup(history.indexes, node.context) if history else None
            for history, node in zip(histories, nodes, strict=True)
        ]

    def learn(self, seq: SequenceState) -> None:
        self.add(seq.request.scope, seq.request.prompt, seq.tokens[seq.prompt_length :])

    def add(self, tenant: str, prompt: list[int], reply: list[int]) -> None:
        self._history(tenant).add(prompt[-CONTEXT // 2 :], reply)
        evict_idle_scopes(self._scopes, tenant, lambda each: each.tokens, self._total_tokens)

    def erase(self, tenant: str) -> None:
        drop_tenant(self._scopes, tenant)

    def expire(self, before: float) -> None:
        for history in self._scopes.values():
            history.expire(before)

    def state(self) -> dict[str, list[Reply]]:
        return dict(self.state_by_scope())

    def state_by_scope(self) -> Iterator[tuple[str, list[Reply]]]:
        """Yield the entries of `state`. The engine may step between two."""
        for scope in list(self._scopes):
            if history := self._scopes.get(scope):
                yield scope, history.replies()

    def restore(self, state: dict[str, list[Reply]]) -> None:
        for tenant, replies in state.items():
            for reply in replies:
                self._history(tenant).add(*reply)

    def _history(self, tenant: str) -> History:
        if tenant not in self._scopes:
            self._scopes[tenant] = History(self._max_tokens, self._lifetime, self.index_class)
        return self._scopes[tenant]
