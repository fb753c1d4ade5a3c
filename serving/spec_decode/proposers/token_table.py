"""Drafts from what the target thought before: Token Recycling, with STAND's stored chances."""

import base64
import struct
from array import array
from collections.abc import Sequence
from typing import Any

from serving.core.tree import Node, Tree
from serving.sampling.base import TOP_TOKENS, SamplerOutput
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import Proposal, Proposer

ORDERS = (3, 2, 1)
TOKEN_BITS = 21
MEMORY = 16  # an entry is the mean of about this many of its latest sightings
ENTRY = struct.Struct(f"<H{TOP_TOKENS}I{TOP_TOKENS}e")  # sightings, tokens, chances


def _keys(context: tuple[int, ...]) -> list[tuple[int, int]]:
    """(order, the context's last tokens in one number), the longest first."""
    key = 0
    for token in context[-ORDERS[0] :]:
        key = key << TOKEN_BITS | token + 1
    return [(n, key & (1 << n * TOKEN_BITS) - 1) for n in ORDERS if n <= len(context)]


class TokenTable:
    """The target's mean next-token chances after each short context.

    In two generations: when the newer fills, what has not been seen since the last time is dropped.
    """

    def __init__(self, max_entries: int) -> None:
        self._generation_entries = max_entries // 2
        self._new: dict[int, bytes] = {}
        self._old: dict[int, bytes] = {}

    def __len__(self) -> int:
        return len(self._new) + len(self._old)

    def add(self, context: tuple[int, ...], probs: dict[int, float]) -> None:
        for _, key in _keys(context):
            seen, mean = self._read(key)
            seen = min(seen + 1, MEMORY)
            mean = {token: prob * (1 - 1 / seen) for token, prob in mean.items()}
            for token, prob in probs.items():
                mean[token] = mean.get(token, 0.0) + prob / seen
            best = sorted(mean, key=mean.__getitem__)[-TOP_TOKENS:]
            blank = [0] * (TOP_TOKENS - len(best))
            self._write(key, ENTRY.pack(seen, *best, *blank, *map(mean.get, best), *blank))

    def lookup(self, context: tuple[int, ...]) -> Proposal | None:
        """Backs off to shorter contexts, the less the more often a longer one was seen."""
        probs: dict[int, float] = {}
        unclaimed, grade = 1.0, 0
        for order, key in _keys(context):
            seen, mean = self._read(key)
            if seen:
                grade = grade or 2 * order + (seen > 2)
                share = unclaimed * seen / (seen + 0.5)
                for token, prob in mean.items():
                    probs[token] = probs.get(token, 0.0) + share * prob
                if (unclaimed := unclaimed - share) < 0.15:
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
        if not (entry := self._new.get(key) or self._old.get(key)):
            return 0, {}
        seen, *fields = ENTRY.unpack(entry)
        return seen, {t: c for t, c in zip(fields, fields[TOP_TOKENS:], strict=False) if c}

    def _write(self, key: int, entry: bytes) -> None:
        self._old.pop(key, None)
        if key not in self._new and len(self._new) == self._generation_entries:
            self._old, self._new = self._new, {}
        self._new[key] = entry


class TokenTableProposer(Proposer):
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
