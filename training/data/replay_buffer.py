"""Holds recent traces as a train set and a held-out eval set, and draws batches from them."""

import random
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import NamedTuple

import torch
from torch import Tensor

from datastore.records import Trace
from serving.models.target_head import TargetHead

MAX_TRAINING_TRACES = 4096
MAX_HELD_OUT_TRACES = 64  # the newest, so that the gate evaluates on today's traffic
MIN_CROP = 16  # positions
PROMPT_TOKEN_WEIGHT = 0.2  # in choosing the draft vocabulary, where a reply's token counts 1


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
    features: Tensor
    first: int
    labels: Labels | None = None  # for each position
    topic_adapter: int = 0  # from 1, or 0 for none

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

    def to(self, device: str) -> "Example":
        labels = self.labels
        if labels is not None:
            labels = Labels(labels.tokens.to(device), labels.probs.to(device))
        return replace(
            self, tokens=self.tokens.to(device), features=self.features.to(device), labels=labels
        )


@dataclass(eq=False)
class Entry:
    trace: Trace
    uses: int = 0
    labels: Labels | None = None  # computed at the first use


def is_held_out(conversation: int, share: float) -> bool:
    """Split by conversation, so that a repeated prompt or later turn cannot leak into the gate."""
    return zlib.crc32(str(conversation).encode()) < share * 2**32


class ReplayBuffer:
    """Keeps traces and their labels. Features stay in their store, and are read for each use."""

    def __init__(
        self,
        target_head: TargetHead,
        read_features: Callable[[str], Tensor | None],
        hold_out: float,
    ) -> None:
        self._target_head = target_head
        self._read_features = read_features
        self._hold_out = hold_out
        self._random = random.Random(0)
        self.training: list[Entry] = []  # oldest first, as is `held_out`
        self.held_out: list[Entry] = []
        self.tenants: set[str] = set()  # of all the traces that it has ever held

    @property
    def shared(self) -> list[Entry]:
        """The training traces that are not private to their tenant."""
        return [entry for entry in self.training if entry.trace.shared]

    def add(self, trace: Trace) -> int:
        """Add a trace, and return the number of positions that it adds to the train set."""
        positions = len(trace.tokens) - trace.prompt_length - 1
        if positions < 1:
            return 0
        self.tenants.add(trace.tenant)
        if is_held_out(trace.conversation, self._hold_out):
            self.held_out.append(Entry(trace))
            del self.held_out[:-MAX_HELD_OUT_TRACES]
            return 0
        self.training.append(Entry(trace))
        del self.training[:-MAX_TRAINING_TRACES]
        return positions

    def forget_evicted(self, is_stored: Callable[[str], bool]) -> None:
        """Drop the traces whose features are gone. The store evicts the oldest first."""
        for split in (self.training, self.held_out):
            while split and not is_stored(split[0].trace.id):
                del split[0]

    def batch(self, positions: int, *, whole_replies: bool = False) -> list[Example]:
        """Draw labelled examples with about this many positions in all.

        Less used traces are favoured, so new traffic catches up and old is not forgotten. With
        `whole_replies`, the last reply is not cut to fit, so the size is right only on average.
        """
        examples: list[Example] = []
        remaining = positions
        close_enough = 0.0
        while self.training and remaining > close_enough:
            entry = min(self._random.choices(self.training, k=3), key=lambda entry: entry.uses)
            example = self._load(entry, self.training)
            if example is None:
                continue
            entry.uses += 1
            if entry.labels is None:
                features = example.features[example.first + 1 :]
                entry.labels = Labels(*self._target_head.top_tokens(features))
            example = self._crop(example, entry.labels, positions if whole_replies else remaining)
            examples.append(example)
            remaining -= example.size
            if whole_replies:
                close_enough = example.size / 2
        return examples

    def sample(self, positions: int) -> list[Example]:
        """Draw whole shared traces, without labels, until they have this many positions."""
        shared = self.shared
        examples: list[Example] = []
        for entry in self._random.sample(shared, len(shared)):
            if sum(example.size for example in examples) >= positions:
                break
            if example := self._load(entry, self.training):
                examples.append(example)
        return examples

    def held_out_examples(self, keep: Callable[[Trace], bool] | None = None) -> Iterator[Example]:
        """Load the eval set lazily: all of it, or the traces that `keep` selects."""
        entries = [entry for entry in self.held_out if keep is None or keep(entry.trace)]
        return filter(None, (self._load(entry, self.held_out) for entry in entries))

    def vocabulary(self, size: int) -> Tensor:
        """Choose a draft vocabulary, as sorted token ids.

        The tokens most used in shared replies come first, then those in prompts, and then those
        that BPE ranks first.
        """
        vocab_size = self._target_head.spec.vocab_size
        scores = torch.linspace(0.01, 0, vocab_size, dtype=torch.float64)
        for entry in self.shared:
            weights = torch.ones(len(entry.trace.tokens), dtype=torch.float64)
            weights[: entry.trace.prompt_length] = PROMPT_TOKEN_WEIGHT
            scores.index_add_(0, torch.tensor(entry.trace.tokens), weights)
        return scores.topk(min(size, vocab_size)).indices.sort().values

    def describe(self) -> dict[str, object]:
        """Return the train set's size and time span, as a version's tags."""
        times = [entry.trace.finished for entry in self.training] or [0.0]
        return {
            "traces": len(self.training),
            "first_trace": _iso_time(min(times)),
            "last_trace": _iso_time(max(times)),
        }

    def _load(self, entry: Entry, split: list[Entry]) -> Example | None:
        """Read an entry's features. If they are unusable, remove the entry from its split."""
        example = Example.of(entry.trace, self._read_features(entry.trace.id))
        if example is None:
            split.remove(entry)
        return example

    def _crop(self, example: Example, labels: Labels, max_size: int) -> Example:
        """Take a random stretch, so that a step takes about the same time whatever it draws."""
        size = min(example.size, max(max_size, MIN_CROP))
        offset = self._random.randint(0, example.size - size)
        first = example.first + offset
        stretch = slice(offset, offset + size)
        return Example(
            example.trace,
            tokens=example.tokens[: first + size + 2],
            features=example.features[: first + size + 1],
            first=first,
            labels=Labels(labels.tokens[stretch], labels.probs[stretch]),
        )


def _iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
