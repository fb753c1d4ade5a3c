"""Drafts along logged replies with the engine's own suffix indexes and policy, and no model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import cast

from conf.schema import DraftConfig
from pipeline.bench.proposers import make_sequence
from serving.core.tree import Tree
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.cost_model import CostModel, Work
from serving.spec_decode.factory import build_policy, build_proposer
from serving.spec_decode.speculator import MIN_WEIGHT

SOURCES = ("request", "history")  # the token table needs the target's logits


@dataclass
class Tally:
    """Totals over the passes after each reply's first token."""

    tokens: float = 0
    passes: float = 0
    rows: float = 0
    time: float = 0  # in plain passes

    def add(self, other: "Tally", weight: float = 1) -> None:
        self.tokens += weight * other.tokens
        self.passes += weight * other.passes
        self.rows += weight * other.rows
        self.time += weight * other.time


class SuffixReplay:
    """Follows `method=suffix` through one tenant's traffic."""

    def __init__(self, config: DraftConfig) -> None:
        # These proposers and this policy read nothing else of their context.
        ctx = cast(ProposerContext, SimpleNamespace(config=config, retention=math.inf))
        self._proposers = [build_proposer(name, ctx) for name in SOURCES]
        self._policy = build_policy("merged", ctx)
        self._rows = config.max_rows

    def draft_along(
        self, prompt: list[int], reply: Sequence[int], costs: CostModel | None
    ) -> Tally:
        """Verify drafts against a reply.

        With `costs`, each has only the rows that pay, as when tuning. Without, it has all of
        `draft.max_rows`, and the calibration learns.
        """
        seq = make_sequence(prompt, reply[:1])
        price = costs.price(Work(1), 0) if costs else None
        tally = Tally(tokens=len(reply) - 1)
        while (start := seq.generated) < len(reply):
            tree = Tree(seq)
            grown = self._policy.grow([tree], self._proposers, self._rows, MIN_WEIGHT)
            self._policy.choose_rows(grown, 1, price)
            row: int | None = 0
            while row is not None and seq.generated < len(reply):
                seq.tokens.append(reply[seq.generated])
                row = tree.child_row(row, seq.tokens[-1])
            if costs:
                tally.time += costs.seconds(Work(len(tree.tokens))) / costs.seconds(Work(1))
            else:
                self._policy.observe(tree, list(reply[start : seq.generated]))
            tally.passes += 1
            tally.rows += len(tree.tokens)
        for proposer in self._proposers:
            proposer.release(seq)
        return tally

    def learn(self, prompt: list[int], reply: Sequence[int]) -> None:
        seq = make_sequence(prompt, reply)
        for proposer in self._proposers:
            proposer.learn(seq)
