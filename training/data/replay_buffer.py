"""Holds recent traces as a train set and a held-out eval set, and draws batches from them."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Protocol

import torch
from torch import Tensor

from datastore.records import Trace
from serving.models.target_head import TargetHead
from training.data.example import Example, Labels, count_positions, no_features
from training.data.hold_out import ConversationSplitter, is_held_out
from training.data.index_hits import IndexReplay

MAX_TRAINING_TRACES = 4096  # real ones; there may be as many again from practice
MAX_HELD_OUT_TRACES = 64  # the newest, so that the gate evaluates on today's traffic
MIN_CROP = 16  # positions
PROMPT_TOKEN_WEIGHT = 0.2  # in choosing the draft vocabulary, where a reply's token counts 1


class FeatureSource(Protocol):
    def has(self, trace: Trace) -> bool:
        """Tell whether `get` would be quick."""

    def is_stored(self, trace: Trace) -> bool:
        """Tell whether another process could read them too."""

    def get(self, trace: Trace) -> Tensor | None: ...

    def forget(self, trace: Trace) -> None: ...


@dataclass(frozen=True)
class FeaturesInMemory:
    by_trace_id: dict[str, Tensor]

    def has(self, trace: Trace) -> bool:
        return trace.id in self.by_trace_id

    def is_stored(self, trace: Trace) -> bool:
        return False

    def get(self, trace: Trace) -> Tensor | None:
        return self.by_trace_id.get(trace.id)

    def forget(self, trace: Trace) -> None:
        self.by_trace_id.pop(trace.id, None)


@dataclass(eq=False)
class Entry:
    trace: Trace
    index_hits: Tensor | None
    uses: int = 0
    labels: Labels | None = None  # computed at the first use


class ReplayBuffer:
    """Keeps traces and their labels. Features stay in their source, and are read for each use."""

    def __init__(
        self,
        target_head: TargetHead,
        features: FeatureSource,
        hold_out: float,
        indexes: IndexReplay | None = None,
    ) -> None:
        self._target_head = target_head
        self._features = features
        self._hold_out = hold_out
        self._indexes = indexes
        self._splitter = ConversationSplitter()
        self._random = random.Random(0)
        self.training: list[Entry] = []  # oldest first, as are the next two
        self.held_out: list[Entry] = []
        self.practice: list[Entry] = []
        self.tenants: set[str] = set()  # of all the traces that it has ever held
        self._real = self._practised = 0
        self._defers_features = False

    @property
    def shared(self) -> list[Entry]:
        """The training traces that are not private to their tenant."""
        return [entry for entry in self.training if entry.trace.shared]

    def add(self, trace: Trace) -> int:
        """Add a real trace, and return the number of positions that it adds to the train set."""
        if count_positions(trace) < 1:
            return 0
        self.tenants.add(trace.tenant)
        trace = replace(trace, conversation=self._splitter.conversation_of(trace))
        held_out = is_held_out(trace.conversation, self._hold_out)
        if held_out:
            self._append(trace, self.held_out, MAX_HELD_OUT_TRACES)
        else:
            self._append(trace, self.training, MAX_TRAINING_TRACES)
        if self._indexes:
            self._indexes.add(trace)
        positions = 0 if held_out else count_positions(trace)
        self._real += positions
        return positions

    def add_practice(self, trace: Trace) -> int:
        """Add a trace that the target wrote for practice, and return its number of positions."""
        if count_positions(trace) < 1:
            return 0
        self._append(trace, self.practice, MAX_TRAINING_TRACES)
        self._practised += count_positions(trace)
        return count_positions(trace)

    def positions(self) -> tuple[int, int]:
        """Count the positions that have ever been added to train on: real, and from practice."""
        return self._real, self._practised

    def expire(self, before: float) -> None:
        """Drop the traces that ended before this Unix time, and the practice made from them."""
        for split in (self.training, self.held_out, self.practice):
            for entry in [entry for entry in split if 0 < entry.trace.finished < before]:
                self._remove(entry)
        if self._indexes:
            self._indexes.expire(before)

    @contextmanager
    def deferring_features(self) -> Iterator[None]:
        """Leave stored features out of the block's batches, for a worker that reads its own."""
        self._defers_features = True
        try:
            yield
        finally:
            self._defers_features = False

    def batch(
        self, positions: int, *, whole_replies: bool = False, features: bool = True
    ) -> list[Example]:
        """Draw labelled examples with about this many positions in all.

        Less used traces are favoured, so new traffic catches up and old is not forgotten. With
        `whole_replies`, the last reply is not cut to fit, so the size is right only on average.
        """
        examples: list[Example] = []
        remaining = positions
        close_enough = 0.0
        while self.training and remaining > close_enough:
            entry = min(self._random.choices(self.training + self.practice, k=3), key=self._cost)
            is_deferred = self._defers_features and self._features.is_stored(entry.trace)
            with_features = features and not is_deferred
            example = self._load(entry, with_features or entry.labels is None)
            if example is None:
                continue
            entry.uses += 1
            if entry.labels is None:
                states = example.features[example.first + 1 :]
                entry.labels = Labels(*self._target_head.top_tokens(states))
            example = replace(example, labels=entry.labels)
            if not with_features:
                example = replace(example, features=no_features(entry.trace))
            # A random stretch, so that a step takes about the same time whatever it draws.
            size = min(example.size, max(positions if whole_replies else remaining, MIN_CROP))
            examples.append(example.crop(self._random.randint(0, example.size - size), size))
            remaining -= size
            if whole_replies:
                close_enough = size / 2
        return examples

    def sample(self, positions: int) -> list[Example]:
        """Draw whole shared traces, without labels, until they have this many positions."""
        shared = self.shared
        examples: list[Example] = []
        for entry in self._random.sample(shared, len(shared)):
            if sum(example.size for example in examples) >= positions:
                break
            if example := self._load(entry):
                examples.append(example)
        return examples

    def held_out_examples(
        self, keep: Callable[[Trace], bool] | None = None, *, features: bool = True
    ) -> Iterator[Example]:
        """Load the eval set lazily: all of it, or the traces that `keep` selects."""
        entries = [entry for entry in self.held_out if keep is None or keep(entry.trace)]
        return filter(None, (self._load(entry, features) for entry in entries))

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

    def _append(self, trace: Trace, split: list[Entry], limit: int) -> None:
        split.append(Entry(trace, self._indexes.hits(trace) if self._indexes else None))
        if len(split) > limit:
            self._remove(split[0])

    def _remove(self, entry: Entry) -> None:
        for split in (self.training, self.held_out, self.practice):
            if entry in split:
                split.remove(entry)
        self._features.forget(entry.trace)

    def _cost(self, entry: Entry) -> float:
        """Rank an entry for drawing. Of two that are equally used, a cached one comes first."""
        return entry.uses + (0 if self._features.has(entry.trace) else 0.5)

    def _load(self, entry: Entry, features: bool = True) -> Example | None:
        """Make an entry's example. If its features are unusable, remove the entry."""
        trace = entry.trace
        example = Example.of(trace, self._features.get(trace) if features else no_features(trace))
        if example is None:
            self._remove(entry)
            return None
        hits = entry.index_hits
        return example if hits is None else replace(example, index_hits=hits[-example.size :])


def _iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
