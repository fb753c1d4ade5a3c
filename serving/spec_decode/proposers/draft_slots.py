"""Assigns KV cache slots to the tree nodes that a drafter network runs in one step."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from serving.core.batch import Segment
from serving.core.sequence import SequenceState
from serving.core.tree import Node


@dataclass
class DraftLayout:
    """The nodes of one sequence that have slots, in the terms of a `Segment`."""

    pages: Sequence[int]
    trunk: int
    indices: dict[tuple[int, ...], int]  # by branch
    parents: list[int] = field(default_factory=list)


class DraftSlots:
    def __init__(self, capacity: int, first: int = 0) -> None:
        """A sequence has `capacity` slots after its root's, and attends from index `first` on."""
        self._capacity = capacity
        self._first = first
        self._drafts: dict[SequenceState, DraftLayout] = {}

    def open(self, seq: SequenceState, pages: Sequence[int], trunk: int) -> None:
        """Start a step for a sequence whose root is the last of `trunk` cached tokens."""
        self._drafts[seq] = DraftLayout(pages, trunk, {(): trunk - 1})

    def release(self, seq: SequenceState) -> None:
        self._drafts.pop(seq, None)

    def place(self, nodes: Sequence[Node]) -> tuple[list[Node], list[Segment]]:
        """Give a slot to each node whose parent has one, while there is room.

        Return those nodes, and the segments of a pass that runs them in that order.
        """
        by_seq: dict[SequenceState, list[Node]] = {}
        for node in nodes:
            draft = self._drafts.get(node.seq)
            branch = node.branch
            if draft and branch[:-1] in draft.indices and len(draft.parents) < self._capacity:
                draft.indices[branch] = draft.trunk + len(draft.parents)
                draft.parents.append(draft.indices[branch[:-1]])
                by_seq.setdefault(node.seq, []).append(node)
        segments = []
        for seq, own in by_seq.items():
            draft = self._drafts[seq]
            start = draft.trunk + len(draft.parents) - len(own)
            segments.append(
                Segment(draft.pages, start, len(own), draft.trunk, draft.parents, self._first)
            )
        return [node for own in by_seq.values() for node in own], segments
