"""A trace in the form that recipes train on."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from datastore.records import TRACED_FEATURES, Trace

INDEX_HIT_WEIGHT = 0.4  # in the loss, of a token that the suffix indexes would have drafted anyway


class Labels(NamedTuple):
    """The target's likeliest next tokens at each position, with their probabilities."""

    tokens: Tensor
    probs: Tensor


@dataclass(frozen=True)
class Example:
    """A trace, or a stretch of one, with the target's features.

    The drafter reads `features[i]` and `tokens[i + 1]`, and predicts `tokens[i + 2]`. The example's
    *positions* are the values of i that are trained on: `size` of them, from `first` on. Those
    before `first` are only context.
    """

    trace: Trace
    tokens: Tensor  # one more than there are features
    features: Tensor  # with no columns, for a drafter that reads only tokens
    first: int
    labels: Labels | None = None  # for each position
    topic_adapter: int = 0  # from 1, or 0 for none
    index_hits: Tensor | None = None  # whether the suffix indexes were right at each position

    @classmethod
    def of(cls, trace: Trace, features: Tensor | None) -> "Example | None":
        """Make an example of a whole reply, unless its features are missing or not finite."""
        if features is None or not features.isfinite().all():
            return None
        skipped = len(trace.tokens) - 1 - len(features)  # a long trace keeps its last features only
        first = max(trace.prompt_length - 1 - skipped, 0)
        return cls(trace, torch.tensor(trace.tokens[skipped:]), features, first)

    @property
    def size(self) -> int:
        return len(self.features) - 1 - self.first

    @property
    def next_tokens(self) -> Tensor:
        """The token that the drafter should predict at each position."""
        return self.tokens[self.first + 2 :]

    @property
    def loss_weights(self) -> Tensor:
        """A weight for each position, which favours those where only the drafter can help."""
        if self.index_hits is None:
            return self.tokens.new_ones(self.size, dtype=torch.float32)
        return torch.where(self.index_hits, INDEX_HIT_WEIGHT, 1.0)

    def crop(self, offset: int, size: int) -> "Example":
        """Keep `size` of the positions, from `offset` on, with all the context before them."""
        first = self.first + offset
        stretch = slice(offset, offset + size)
        return replace(
            self,
            tokens=self.tokens[: first + size + 2],
            features=self.features[: first + size + 1],
            first=first,
            labels=Labels(*(part[stretch] for part in self.labels)) if self.labels else None,
            index_hits=None if self.index_hits is None else self.index_hits[stretch],
        )

    def to(self, device: str) -> "Example":
        return replace(
            self,
            tokens=self.tokens.to(device),
            features=self.features.to(device),
            labels=Labels(*(part.to(device) for part in self.labels)) if self.labels else None,
            index_hits=None if self.index_hits is None else self.index_hits.to(device),
        )


def no_features(trace: Trace) -> Tensor:
    """Stand in for a trace's features: as many rows, and no columns."""
    return torch.empty(min(len(trace.tokens) - 1, TRACED_FEATURES), 0)


def count_positions(trace: Trace) -> int:
    """Count the positions of a trace that can be trained on."""
    return min(len(trace.tokens) - trace.prompt_length, TRACED_FEATURES) - 1
