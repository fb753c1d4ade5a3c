"""The input of a forward pass: a flat batch in which prefill, decoding and draft trees mix."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

PAGE_SIZE = 16  # token slots in one page (vLLM's "block") of the KV cache


@dataclass(frozen=True, slots=True)
class Segment:
    """One sequence's part of a pass: `count` tokens, stored from index `start` of its pages.

    Indices below `trunk` are ordinary text, each at its own position. The rest form a tree that
    hangs from the trunk's end: `parents[i]` is the parent of index `trunk + i`, parents first.
    A token attends to the trunk from index `first` on, and to its own branch.
    """

    pages: Sequence[int]
    start: int
    count: int
    trunk: int
    parents: Sequence[int] = ()
    first: int = 0
    state: int = 0  # the sequence's slot of recurrent states, if the model has any

    def __post_init__(self) -> None:
        end = self.start + self.count
        assert 0 <= self.first <= self.start < end <= len(self.pages) * PAGE_SIZE
        assert end == self.trunk + len(self.parents)
        assert all(self.trunk - 1 <= p < i for i, p in enumerate(self.parents, self.trunk))

    def positions(self) -> list[int]:
        """Return each token's position in the text. Siblings in the tree share one."""
        tree: list[int] = []
        for parent in self.parents:
            tree.append(self.trunk if parent < self.trunk else tree[parent - self.trunk] + 1)
        return [*range(self.start, self.trunk), *tree[max(self.start - self.trunk, 0) :]]


class TextOwner(Protocol):
    """The sequence that a segment is a part of."""

    tokens: list[int]


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    """The tokens of one forward pass. Each token is one row of every activation matrix.

    Each rank's KV cache turns `segments` into its back end's attention metadata.
    """

    tokens: Sequence[int]  # the segments' tokens, end to end
    segments: Sequence[Segment]
    logits_indices: Sequence[int]  # the rows whose logits are needed
    loras: Sequence[int] = ()  # each token's LoRA adapter, from 1, or 0 for none; empty for all 0
    owners: Sequence[TextOwner] = ()  # each segment's, for a target that does not use the pages

    def positions(self) -> list[int]:
        return [position for segment in self.segments for position in segment.positions()]

    def with_loras(self, by_segment: Iterable[int]) -> "ForwardBatch":
        """Give each segment's tokens its LoRA adapter."""
        pairs = zip(by_segment, self.segments, strict=True)
        return replace(self, loras=[lora for lora, segment in pairs for _ in range(segment.count)])


def slots_of(pages: Sequence[int], indices: Sequence[int]) -> list[int]:
    """Map a sequence's token indices to cache slots, through its page table."""
    return [pages[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE for index in indices]


def pages_for(tokens: int) -> int:
    """Return the number of pages that hold this many tokens."""
    return -(-tokens // PAGE_SIZE)
