"""Chooses which of a small model's layers EasySpec groups: those where it changes the least."""

import math
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from serving.core.batch import PAGE_SIZE, Segment

Groups = tuple[range, ...]  # every layer, in order
Pass = Callable[[Sequence[int], Sequence[Segment], Groups], Tensor]  # gives each row's logits

DRAFTED = 5  # rows in each probe, which are about a draft's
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


def grouped(layers: int, size: int, starts: Iterable[int] = ()) -> Groups:
    """Groups of `size` from these layers on. The others stay alone."""
    first_of = {start + i: start for start in starts for i in range(size)}
    edges = [i for i in range(layers) if first_of.get(i, i) == i]
    return tuple(map(range, edges, [*edges[1:], layers]))


def choose_groups(run: Pass, text: list[int], layers: int, size: int, budget: float) -> Groups:
    """As many as keep the next token's distribution within `budget` in total variation, and one at
    least. Each is measured alone on the text, and their errors add as independent ones would.

    It overwrites the cache's first pages: two for each page of the text.
    """
    pages, starts = -(-len(text) // PAGE_SIZE), range(1, layers - size + 1)
    places = range(PAGE_SIZE, len(text) - DRAFTED, PAGE_SIZE)
    if size == 1 or not starts or not places:
        return grouped(layers, size, starts[::size])
    run(text, [Segment(range(pages), 0, len(text), len(text))], alone := grouped(layers, 1))
    tokens = [token for at in places for token in text[at : at + DRAFTED]]
    probes = [
        Segment([*range(at // PAGE_SIZE), pages + at // PAGE_SIZE], at, DRAFTED, at + DRAFTED)
        for at in places
    ]
    exact = run(tokens, probes, alone).softmax(1)

    def error(start: int) -> float:
        fuzzy = run(tokens, probes, grouped(layers, size, [start])).softmax(1)
        return (fuzzy - exact).abs().sum(1).mean().item() / 2

    cheapest = _cheapest({start: error(start) ** 2 for start in starts}, size)
    within = [chosen for cost, chosen in cheapest if cost <= budget**2]
    return grouped(layers, size, within[-1] or cheapest[1][1])


def _cheapest(costs: dict[int, float], size: int) -> list[tuple[float, tuple[int, ...]]]:
    """For each number of groups that do not overlap, the least cost and their starts."""
    none: list[tuple[float, tuple[int, ...]]] = [(0.0, ())]
    upto: dict[int, list[tuple[float, tuple[int, ...]]]] = {}  # using no start after this one
    for start, cost in costs.items():
        without = upto.get(start - 1, none)
        using = none + [(c + cost, (*s, start)) for c, s in upto.get(start - size, none)]
        padded = without + [(math.inf, ())] * (len(using) - len(without))
        upto[start] = list(map(min, padded, using))
    return upto[max(costs)]
