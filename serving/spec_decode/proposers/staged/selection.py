"""Chooses the nodes of a draft tree that are worth a row in a pass of a draft model."""

from collections.abc import Sequence
from typing import NamedTuple

from serving.core.tree import Branch
from serving.spec_decode.proposer import OpenNode


class Selection(NamedTuple):
    branches: list[Branch]  # parents first
    profit: float  # in tokens, after paying for the rows but not for the pass


def select_nodes(
    nodes: Sequence[OpenNode],
    *,
    value: float,
    row_cost: float,
    floor: float,
    accepted_rows_are_free: bool,
) -> Selection:
    """Return the subtrees with the highest profit, of one tree's open nodes.

    An answer gains `value` times the node's weight and uncertainty, and its row takes the time of
    `row_cost` tokens. A node that weighs no more than `floor` gets no row in the target's pass.
    """
    profits = {}
    for branch, weight, uncertainty in nodes:
        gain = value * max(weight - floor, 0) * uncertainty
        profits[branch] = gain - row_cost * (1 - weight if accepted_rows_are_free else 1)
    total = 0.0
    for branch in reversed(profits):
        if profits[branch] <= 0:
            continue
        if branch and branch[:-1] in profits:
            profits[branch[:-1]] += profits[branch]
        else:
            total += profits[branch]
    chosen: dict[Branch, None] = {}
    for branch, profit in profits.items():
        parent_is_run = not branch or branch[:-1] in chosen or branch[:-1] not in profits
        if profit > 0 and parent_is_run:
            chosen[branch] = None
    return Selection(list(chosen), total)
