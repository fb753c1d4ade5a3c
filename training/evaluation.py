"""Replays a drafter on traces that it was not trained on."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from training.data.example import Example

CHAIN_DEPTH = 4  # draft tokens in each chain that is evaluated
MISS = 100  # the rank of a token that the drafter cannot propose, or that is past the reply's end

# [position, depth]: how many tokens the drafter prefers to the true one, in a chain that starts at
# that position and has been right so far.
Ranks = NDArray[np.int8]
# Drafts a chain of the given depth from every position of an example. A recipe makes one from a
# drafter's weights.
Evaluator = Callable[[Example, int], Ranks]


@dataclass(frozen=True)
class Replayed:
    """One drafter's result on one example."""

    conversation: int
    ranks: Ranks
    index_hits: NDArray[np.bool]  # whether the suffix indexes were right at each position


def no_drafter(example: Example, depth: int) -> Ranks:
    return np.full((example.size, depth), MISS, np.int8)


def chain_ranks(next_ranks: Sequence[int], depth: int) -> Ranks:
    """Lay out the ranks of a drafter whose guesses depend on the text alone, and not on depth."""
    padded = np.minimum([*next_ranks, *[MISS] * (depth - 1)], MISS).astype(np.int8)
    return np.lib.stride_tricks.sliding_window_view(padded, depth).copy()


def count_accepted(ranks: Ranks) -> int:
    """Count the draft tokens that the target would have accepted, in all the chains."""
    return int((ranks == 0).cumprod(1).sum())


def replay(evaluators: Sequence[Evaluator], examples: Iterable[Example]) -> list[list[Replayed]]:
    """Return each drafter's results, in one order for all. The examples are read only once."""
    results: list[list[Replayed]] = [[] for _ in evaluators]
    for example in examples:
        hits = np.zeros(example.size, bool)
        if example.index_hits is not None:
            hits = example.index_hits.numpy()
        for own, evaluator in zip(results, evaluators, strict=True):
            own.append(Replayed(example.trace.conversation, evaluator(example, CHAIN_DEPTH), hits))
    return results


def by_conversation(results: Iterable[Replayed]) -> list[list[Replayed]]:
    groups = defaultdict(list)
    for result in results:
        groups[result.conversation].append(result)
    return list(groups.values())


def acceptance_lengths(results: Iterable[Replayed]) -> list[float]:
    """Return the drafter's acceptance length by itself, on each conversation.

    That is the mean number of tokens that a forward pass yields: the accepted draft tokens and one
    of the target's own.
    """
    joined = [np.concatenate([each.ranks for each in group]) for group in by_conversation(results)]
    return [1 + count_accepted(ranks) / len(ranks) for ranks in joined]
