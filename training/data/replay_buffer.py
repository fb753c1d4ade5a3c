"""The traces that the trainer may learn from, and those kept from it for the gate."""

import random
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import torch
from torch import Tensor

from datastore.records import Trace
from serving.models.target_head import TargetHead

MAX_TRAINING = 4096
MAX_HELD_OUT = 64  # the newest, so that the gate judges on today's traffic


@dataclass(frozen=True)
class Example:
    """Row i holds the features of token i. Rows from `first` on have a drafted token to predict."""

    trace: Trace
    tokens: Tensor  # one more than there are rows
    features: Tensor
    first: int
    labels: tuple[Tensor, Tensor] | None = None  # the teacher's ids and chances, from `first` on
    adapter: int = 0

    @classmethod
    def of(cls, trace: Trace, features: Tensor | None) -> "Example | None":
        """None if the features have been evicted or are no use."""
        if features is None or not features.isfinite().all():
            return None
        skipped = len(trace.tokens) - 1 - len(features)
        first = max(trace.prompt_length - 1 - skipped, 0)
        return cls(trace, torch.tensor(trace.tokens[skipped:]), features, first)

    @property
    def size(self) -> int:
        return len(self.features) - 1 - self.first

    def to(self, device: str) -> "Example":
        tokens, features = self.tokens.to(device), self.features.to(device)
        labels = self.labels and (self.labels[0].to(device), self.labels[1].to(device))
        return replace(self, tokens=tokens, features=features, labels=labels)


@dataclass(eq=False)
class Entry:
    trace: Trace
    uses: int = 0
    labels: tuple[Tensor, Tensor] | None = None


def is_held_out(conversation: int, share: float) -> bool:
    """By conversation, so that a repeated prompt or a later turn cannot leak into the gate."""
    return zlib.crc32(str(conversation).encode()) < share * 2**32


class ReplayBuffer:
    """Features stay in their store and are read for each use; only labels are kept here."""

    def __init__(
        self, target_head: TargetHead, features: Callable[[str], Tensor | None], hold_out: float
    ) -> None:
        self._target_head, self._features, self._hold_out = target_head, features, hold_out
        self.training: list[Entry] = []
        self.held_out: list[Entry] = []
        self.tenants: set[str] = set()  # of all the traces that it has ever held
        self._random = random.Random(0)

    @property
    def shared(self) -> list[Entry]:
        return [entry for entry in self.training if entry.trace.shared]

    def add(self, trace: Trace) -> int:
        """Returns the number of positions that it adds to learn from."""
        positions = len(trace.tokens) - trace.prompt_length - 1
        if positions < 1:
            return 0
        self.tenants.add(trace.tenant)
        if is_held_out(trace.conversation, self._hold_out):
            self.held_out = [*self.held_out[1 - MAX_HELD_OUT :], Entry(trace)]
            return 0
        self.training.append(Entry(trace))
        del self.training[:-MAX_TRAINING]
        return positions

    def forget_evicted(self, is_stored: Callable[[str], bool]) -> None:
        """Features are evicted oldest first, and a trace is no use without them."""
        for shelf in (self.training, self.held_out):
            while shelf and not is_stored(shelf[0].trace.id):
                del shelf[0]

    def batch(self, positions: int, *, whole: bool = False) -> list[Example]:
        """Less used traces are favoured, so new traffic catches up and old is not forgotten.

        With `whole`, the last reply is not cut to fit, so the size is right only on average.
        """
        examples: list[Example] = []
        left = positions
        while self.training and left > (examples[-1].size / 2 if whole and examples else 0):
            entry = min(self._random.choices(self.training, k=3), key=lambda entry: entry.uses)
            if example := self._load(entry, self.training):
                entry.uses += 1
                if entry.labels is None:
                    entry.labels = self._target_head.top_tokens(
                        example.features[example.first + 1 :]
                    )
                examples.append(self._window(example, entry.labels, positions if whole else left))
                left -= examples[-1].size
        return examples

    def sample(self, positions: int) -> list[Example]:
        """Of the shared traces, without labels."""
        examples: list[Example] = []
        for entry in self._random.sample(shared := self.shared, len(shared)):
            if sum(example.size for example in examples) >= positions:
                break
            examples += filter(None, [self._load(entry, self.training)])
        return examples

    def held_out_examples(self, wanted: Callable[[Trace], bool] = bool) -> Iterator[Example]:
        entries = [entry for entry in self.held_out if wanted(entry.trace)]
        return filter(None, (self._load(entry, self.held_out) for entry in entries))

    def window(self) -> dict[str, object]:
        """The traces that can be drawn now."""
        times = [entry.trace.finished for entry in self.training] or [0.0]
        first, last = (datetime.fromtimestamp(pick(times), UTC) for pick in (min, max))
        ends = {"first_trace": first, "last_trace": last}
        return {"traces": len(self.training)} | {
            k: t.isoformat(timespec="seconds") for k, t in ends.items()
        }

    def vocabulary(self, size: int) -> Tensor:
        """The ids most used in replies, then in prompts, then those that BPE ranks first."""
        total = self._target_head.spec.vocab_size
        scores = torch.linspace(0.01, 0, total, dtype=torch.float64)
        for trace in (entry.trace for entry in self.shared):
            weights = torch.ones(len(trace.tokens), dtype=torch.float64)
            weights[: trace.prompt_length] = 0.2
            scores.index_add_(0, torch.tensor(trace.tokens), weights)
        return scores.topk(min(size, total)).indices.sort().values

    def _load(self, entry: Entry, shelf: list[Entry]) -> Example | None:
        example = Example.of(entry.trace, self._features(entry.trace.id))
        if example is None:
            shelf.remove(entry)
        return example

    def _window(self, example: Example, labels: tuple[Tensor, Tensor], most: int) -> Example:
        """At most `most` positions, so that a step takes about the same time whatever it draws."""
        size = min(example.size, max(most, 16))
        skip = self._random.randint(0, example.size - size)
        rows = example.first + skip + size + 1
        ids, probs = (part[skip : skip + size] for part in labels)
        tokens, features = example.tokens[: rows + 1], example.features[:rows]
        return Example(example.trace, tokens, features, example.first + skip, (ids, probs))
