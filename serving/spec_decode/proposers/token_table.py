"""Drafts from the target's earlier output distributions, looked up by the last few tokens.

This is Token Recycling, with the stored probabilities of STAND.
"""

import base64
import struct
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from datastore.records import drop_tenant, evict_idle_scopes
from serving.core.sequence import SequenceState
from serving.core.tree import Node, Tree
from serving.sampling.base import TOP_TOKENS, SamplerOutput
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import Proposal, Proposer

ORDERS = (3, 2, 1)  # the lengths of the contexts
TOKEN_BITS = 21
MAX_COUNT = 16  # an entry is a moving average over about this many occurrences
MIN_UNCLAIMED = 0.15  # shorter contexts are ignored once longer ones leave less probability
MAX_UNSHARED_TREES = 256  # the newest, since the last delta; adding them holds up a step
ENTRY = struct.Struct(f"<H{TOP_TOKENS}I{TOP_TOKENS}e")  # count, tokens, float16 probabilities


def _keys(context: tuple[int, ...]) -> list[tuple[int, int]]:
    """Pack the context's last tokens into an integer for each order. Return (order, key) pairs."""
    packed = 0
    for token in context[-ORDERS[0] :]:
        packed = (packed << TOKEN_BITS) | (token + 1)
    return [
        (order, packed & ((1 << (order * TOKEN_BITS)) - 1))
        for order in ORDERS
        if order <= len(context)
    ]


class ObservedTree(NamedTuple):
    """A tenant's scope, and the arguments of `add_tree`."""

    scope: str
    context: tuple[int, ...]
    tokens: list[int]
    parents: list[int]
    likeliest: list[dict[int, float]]


class ProbabilityTable(Protocol):
    """What `TokenTable` and its twin in C both offer."""

    def __len__(self) -> int: ...

    def add_tree(
        self,
        context: tuple[int, ...],
        tokens: list[int],
        parents: list[int],
        likeliest: list[dict[int, float]],
        /,
    ) -> None: ...

    def lookup(self, context: tuple[int, ...], /) -> tuple[dict[int, float], int]: ...

    def dump(self) -> tuple[bytes, bytes]: ...

    def load(self, keys: bytes, entries: bytes, /) -> None: ...


class TokenTable:
    """The target's mean next-token probabilities after each short context.

    It has two generations. When the newer fills, the older's entries are dropped.
    """

    def __init__(self, max_entries: int) -> None:
        self._generation_entries = max_entries // 2
        self._new: dict[int, bytes] = {}
        self._old: dict[int, bytes] = {}

    def __len__(self) -> int:
        return len(self._new) + len(self._old)

    def add_tree(
        self,
        context: tuple[int, ...],
        tokens: list[int],
        parents: list[int],
        likeliest: list[dict[int, float]],
    ) -> None:
        """Add the distribution after each row of a tree. `context` ends with the root's token."""
        contexts = [context[-ORDERS[0] :]]
        for token, parent in zip(tokens[1:], parents[1:], strict=True):
            contexts.append((*contexts[parent], token))
        for own, probs in zip(contexts, likeliest, strict=True):
            if probs:
                self.add(own, probs)

    def add(self, context: tuple[int, ...], probs: dict[int, float]) -> None:
        """Average one distribution into the entry of each of the context's suffixes."""
        for _, key in _keys(context):
            count, mean = self._read(key)
            count = min(count + 1, MAX_COUNT)
            mean = {token: prob * (1 - 1 / count) for token, prob in mean.items()}
            for token, prob in probs.items():
                mean[token] = mean.get(token, 0.0) + prob / count
            best = sorted(mean, key=mean.__getitem__)[-TOP_TOKENS:]
            padding = [0] * (TOP_TOKENS - len(best))
            self._write(key, ENTRY.pack(count, *best, *padding, *map(mean.get, best), *padding))

    def lookup(self, context: tuple[int, ...]) -> tuple[dict[int, float], int]:
        """Interpolate the contexts' entries, and return the probabilities with their grade.

        A frequent long context leaves little to shorter ones.
        """
        probs: dict[int, float] = {}
        unclaimed = 1.0
        grade = 0
        for order, key in _keys(context):
            count, mean = self._read(key)
            if not count:
                continue
            if not grade:  # this is the longest known context
                grade = 2 * order + 1 if count > 2 else 2 * order
            share = unclaimed * count / (count + 0.5)
            for token, prob in mean.items():
                probs[token] = probs.get(token, 0.0) + share * prob
            unclaimed -= share
            if unclaimed < MIN_UNCLAIMED:
                break
        return probs, grade

    def dump(self) -> tuple[bytes, bytes]:
        """Return the keys and the entries, the oldest first."""
        keys = array("q", [*self._old, *self._new]).tobytes()
        return keys, b"".join([*self._old.values(), *self._new.values()])

    def load(self, keys: bytes, entries: bytes) -> None:
        for i, key in enumerate(array("q", keys)):
            self._write(key, entries[i * ENTRY.size : (i + 1) * ENTRY.size])

    def _read(self, key: int) -> tuple[int, dict[int, float]]:
        entry = self._new.get(key) or self._old.get(key)
        if entry is None:
            return 0, {}
        count, *fields = ENTRY.unpack(entry)
        pairs = zip(fields[:TOP_TOKENS], fields[TOP_TOKENS:], strict=True)
        return count, {token: prob for token, prob in pairs if prob}

    def _write(self, key: int, entry: bytes) -> None:
        self._old.pop(key, None)
        if key not in self._new and len(self._new) == self._generation_entries:
            self._old = self._new
            self._new = {}
        self._new[key] = entry


class TokenTableProposer(Proposer):
    """Keeps a table for each tenant, and fills it from every row that the target verifies."""

    name = "table"
    cost = 1
    observes_late = True
    table_class: Callable[[int], ProbabilityTable] = TokenTable

    def __init__(self, ctx: ProposerContext) -> None:
        self._max_entries = ctx.config.table_entries
        self._total_entries = ctx.config.table_entries * ctx.config.full_indexes
        self._width = ctx.config.width
        self._scopes: dict[str, ProbabilityTable] = {}
        self._unshared: deque[ObservedTree] = deque(maxlen=0)  # only a replica keeps any

    @property
    def entries(self) -> int:
        return sum(map(len, self._scopes.values()))

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        return [self._proposal(node) for node in nodes]

    def observe(self, tree: Tree, sampled: SamplerOutput) -> None:
        # A rejected row is still right about its own branch.
        likeliest = [sampled.likeliest(row) for row in range(len(tree.tokens))]
        context = tree.root.context[-ORDERS[0] :]
        self._add(
            ObservedTree(tree.seq.request.scope, context, tree.tokens, tree.parents, likeliest)
        )

    def learn(self, seq: SequenceState) -> None:
        if scores := seq.reply_scores:  # of a logged reply, which no tree has shown it
            context = tuple(seq.request.prompt[-ORDERS[0] :])
            chain = seq.tokens[seq.prompt_length - 1 : -1]
            parents = list(range(-1, len(chain) - 1))
            likeliest = [score.likeliest for score in scores]
            self._add(ObservedTree(seq.request.scope, context, chain, parents, likeliest))
        evict_idle_scopes(self._scopes, seq.request.scope, len, self._total_entries)

    def erase(self, tenant: str) -> None:
        drop_tenant(self._scopes, tenant)
        self._unshared.clear()

    def keep_unshared(self) -> None:
        """From now on, keep what it observes for `take_delta`."""
        self._unshared = deque(maxlen=MAX_UNSHARED_TREES)

    def take_delta(self) -> list[ObservedTree]:
        trees = list(self._unshared)
        self._unshared.clear()
        return trees

    def apply_delta(self, trees: Sequence[ObservedTree]) -> None:
        """Add what another replica has observed."""
        for tree in trees:
            self._table(tree.scope).add_tree(
                tree.context, tree.tokens, tree.parents, tree.likeliest
            )
        for scope in {tree.scope for tree in trees}:
            evict_idle_scopes(self._scopes, scope, len, self._total_entries)

    def state(self) -> dict[str, Any]:
        return dict(self.state_by_scope())

    def state_by_scope(self) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield the entries of `state`. The engine may step between two."""
        for scope in list(self._scopes):
            if (table := self._scopes.get(scope)) is not None:
                keys, entries = (base64.b64encode(part).decode() for part in table.dump())
                yield scope, {"keys": keys, "entries": entries}

    def restore(self, state: dict[str, Any]) -> None:
        for tenant, saved in state.items():
            keys, entries = base64.b64decode(saved["keys"]), base64.b64decode(saved["entries"])
            self._table(tenant).load(keys, entries)

    def _add(self, tree: ObservedTree) -> None:
        self._table(tree.scope).add_tree(tree.context, tree.tokens, tree.parents, tree.likeliest)
        self._unshared.append(tree)

    def _proposal(self, node: Node) -> Proposal | None:
        table = self._scopes.get(node.seq.request.scope)
        if not table:
            return None
        probs, grade = table.lookup(node.context)
        if len(probs) > self._width:
            probs = {token: probs[token] for token in node.next_noise.rank(probs)[: self._width]}
        return Proposal(probs, grade) if probs else None

    def _table(self, tenant: str) -> ProbabilityTable:
        if tenant not in self._scopes:
            self._scopes[tenant] = self.table_class(self._max_entries)
        return self._scopes[tenant]
