"""Drafts from the target's earlier output distributions, looked up by the last few tokens.

This is Token Recycling, with the stored probabilities of STAND.
"""

import base64
import struct
from array import array
from collections.abc import Sequence
from typing import Any

from serving.core.tree import Node, Tree
from serving.sampling.base import TOP_TOKENS, SamplerOutput
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import Proposal, Proposer

ORDERS = (3, 2, 1)  # the lengths of the contexts
TOKEN_BITS = 21
MAX_COUNT = 16  # an entry is a moving average over about this many occurrences
MIN_UNCLAIMED = 0.15  # shorter contexts are ignored once longer ones leave less probability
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

    def lookup(self, context: tuple[int, ...]) -> Proposal | None:
        """Interpolate the contexts' entries. A frequent long one leaves little to shorter ones."""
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
        return Proposal(probs, grade) if probs else None

    def state(self) -> dict[str, str]:
        keys = array("q", [*self._old, *self._new]).tobytes()
        entries = b"".join([*self._old.values(), *self._new.values()])
        return {
            "keys": base64.b64encode(keys).decode(),
            "entries": base64.b64encode(entries).decode(),
        }

    def restore(self, state: dict[str, str]) -> None:
        entries = base64.b64decode(state["entries"])
        for i, key in enumerate(array("q", base64.b64decode(state["keys"]))):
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

    def __init__(self, ctx: ProposerContext) -> None:
        self._max_entries = ctx.config.table_entries
        self._width = ctx.config.width
        self._tenants: dict[str, TokenTable] = {}

    @property
    def entries(self) -> int:
        return sum(map(len, self._tenants.values()))

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        return [self._proposal(node) for node in nodes]

    def observe(self, tree: Tree, sampled: SamplerOutput) -> None:
        table = self._table(tree.seq.request.tenant)
        for row, node in enumerate(tree.rows):  # a rejected row is still right about its own branch
            if probs := sampled.likeliest(row):
                table.add(node.context, probs)

    def erase(self, tenant: str) -> None:
        self._tenants.pop(tenant, None)

    def state(self) -> dict[str, Any]:
        return {tenant: table.state() for tenant, table in self._tenants.items()}

    def restore(self, state: dict[str, Any]) -> None:
        for tenant, table in state.items():
            self._table(tenant).restore(table)

    def _proposal(self, node: Node) -> Proposal | None:
        table = self._tenants.get(node.seq.request.tenant)
        found = table.lookup(node.context) if table else None
        if found is None or len(found.probs) <= self._width:
            return found
        best = node.next_noise.rank(found.probs)[: self._width]
        return Proposal({token: found.probs[token] for token in best}, found.grade)

    def _table(self, tenant: str) -> TokenTable:
        if tenant not in self._tenants:
            self._tenants[tenant] = TokenTable(self._max_entries)
        return self._tenants[tenant]
