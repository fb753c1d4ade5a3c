"""Chooses which of a draft model's layers EasySpec groups: those where it changes the least."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from serving.core.batch import PAGE_SIZE, Segment, pages_for

Groups = tuple[range, ...]  # covers every layer, in order
Pass = Callable[[Sequence[int], Sequence[Segment], Groups], Tensor]  # gives each row's logits

PROBE_TOKENS = 5  # about as many as in a draft
# Prose, sums, code and names that come back, since different layers matter to each.
SAMPLE = b"""\
The harbour at Port Ellen handles grain, timber and salt. In 1998 the harbour master counted 412 \
ships; in 1999 she counted 437. Most of the ships that carry timber leave Port Ellen before dawn, \
because the tide is higher then.

Question: How many more ships did the harbour master count in 1999 than in 1998?
Answer: She counted 437 ships in 1999 and 412 ships in 1998, so 437 - 412 = 25 more ships.

def count_ships(harbour, cargo):
    total = 0
    for ship in harbour.ships:
        if ship.cargo == cargo:
            total += 1
    return total

The function count_ships returns the number of ships in the harbour that carry a given cargo, such \
as grain, timber or salt. Please let me know if you have any other questions."""


class Selection(NamedTuple):
    """Some groups that do not overlap. Selections compare by their cost."""

    cost: float
    starts: tuple[int, ...]  # each group's first layer


def grouped(layers: int, size: int, starts: Iterable[int] = ()) -> Groups:
    """Make a group of `size` layers at each start, and leave every other layer alone."""
    first_of = {start + offset: start for start in starts for offset in range(size)}
    edges = [layer for layer in range(layers) if first_of.get(layer, layer) == layer]
    return tuple(range(start, end) for start, end in pairwise([*edges, layers]))


def choose_groups(run: Pass, text: list[int], layers: int, size: int, budget: float) -> Groups:
    """Make as many groups as keep the next token's distribution within `budget` of the exact one,
    in total variation, and at least one.

    Each possible group is measured alone on short probes of the text, and errors are added as
    independent ones would be. This overwrites the KV cache's first pages, two for each of the text.
    """
    starts = range(1, layers - size + 1)
    positions = range(PAGE_SIZE, len(text) - PROBE_TOKENS, PAGE_SIZE)
    if size == 1 or not starts or not positions:
        return grouped(layers, size, starts[::size])

    pages = pages_for(len(text))
    ungrouped = grouped(layers, 1)
    run(text, [Segment(range(pages), 0, len(text), len(text))], ungrouped)
    tokens = []
    probes = []
    for position in positions:  # each probe reads the text's pages, and writes to one of its own
        page = position // PAGE_SIZE
        tokens += text[position : position + PROBE_TOKENS]
        page_table = [*range(page), pages + page]
        probes.append(Segment(page_table, position, PROBE_TOKENS, position + PROBE_TOKENS))
    exact = run(tokens, probes, ungrouped).softmax(1)

    def total_variation(start: int) -> float:
        approximate = run(tokens, probes, grouped(layers, size, [start])).softmax(1)
        return (approximate - exact).abs().sum(1).mean().item() / 2

    selections = _cheapest({start: total_variation(start) ** 2 for start in starts}, size)
    affordable = [selection for selection in selections if selection.cost <= budget**2]
    return grouped(layers, size, affordable[-1].starts or selections[1].starts)


def _cheapest(costs: dict[int, float], size: int) -> list[Selection]:
    """Find the cheapest selection of 0, 1, 2... groups, by dynamic programming over the starts."""
    empty = [Selection(0.0, ())]
    best: dict[int, list[Selection]] = {}  # among those with no start after this one
    for start, cost in costs.items():
        without = best.get(start - 1, empty)
        using = empty + [
            Selection(earlier.cost + cost, (*earlier.starts, start))
            for earlier in best.get(start - size, empty)
        ]
        impossible = [Selection(math.inf, ())] * (len(using) - len(without))
        best[start] = list(map(min, without + impossible, using))
    return best[max(costs)]
