"""Measures a drafter's acceptance length offline, on traces that it was not trained on."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from training.data.replay_buffer import Example

CHAIN_DEPTH = 4  # draft tokens in each chain that is evaluated

# Drafts a chain of the given depth from every position of an example, and returns the number of
# draft tokens that the target would have accepted. A recipe makes one from a drafter's weights.
AcceptanceEvaluator = Callable[[Example, int], int]


def evaluate(
    evaluators: Sequence[AcceptanceEvaluator], examples: Iterable[Example]
) -> list[list[float]]:
    """Return each drafter's acceptance length on each conversation, in one order for all.

    The acceptance length is the mean number of tokens that a forward pass yields: the accepted
    draft tokens and one of the target's own. The examples are read only once.
    """
    positions: dict[int, int] = defaultdict(int)
    accepted: list[dict[int, int]] = [defaultdict(int) for _ in evaluators]
    for example in examples:
        conversation = example.trace.conversation
        positions[conversation] += example.size
        for counts, evaluator in zip(accepted, evaluators, strict=True):
            counts[conversation] += evaluator(example, CHAIN_DEPTH)
    return [
        [1 + counts[conversation] / size for conversation, size in positions.items()]
        for counts in accepted
    ]
