"""Chooses the nodes of a draft tree that are worth a row in a pass of the sibling."""

from collections.abc import Sequence
from typing import NamedTuple

from serving.core.tree import Branch
from serving.spec_decode.proposer import OpenNode

# The accepted tokens that an answer adds, at a node that is sure to be reached and where the other
# proposers are sure to be wrong. It is net of what those tokens' own rows cost.
ANSWER_VALUE = 0.8


class Selection(NamedTuple):
    branches: list[Branch]  # parents first
    profit: float  # in tokens, after paying for the rows but not for the pass


def select_nodes(nodes: Sequence[OpenNode], row_cost: float, floor: float) -> Selection:
    """Return the subtrees with the highest profit, of one tree's open nodes.

    `row_cost` is the time of a row in the sibling's pass, in the tokens that the engine makes in
    that time. A node that weighs no more than `floor` could get no row in the target's pass.
    """
    profits = {}
    for branch, weight, uncertainty in nodes:
        gain = ANSWER_VALUE * max(weight - floor, 0) * uncertainty
        # If the token is accepted, the sibling has to run it some time anyway.
        profits[branch] = gain - row_cost * (1 - weight)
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
