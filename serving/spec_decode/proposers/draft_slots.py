"""Where the nodes that a neural source has run stand in its cache, for one step."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from serving.core.batch import Segment
from serving.core.sequence import SequenceState
from serving.core.tree import Node


@dataclass
class Draft:
    pages: Sequence[int]
    trunk: int
    indices: dict[tuple[int, ...], int]  # by branch
    parents: list[int] = field(default_factory=list)


class DraftSlots:
    def __init__(self, room: int, first: int = 0) -> None:
        """Each job has `room` slots after its root's. Its rows see the cache from `first` on."""
        self._room, self._first = room, first
        self._drafts: dict[SequenceState, Draft] = {}

    def open(self, seq: SequenceState, pages: Sequence[int], trunk: int) -> None:
        """The root is the last of `trunk` rows."""
        self._drafts[seq] = Draft(pages, trunk, {(): trunk - 1})

    def release(self, seq: SequenceState) -> None:
        self._drafts.pop(seq, None)

    def place(self, nodes: Sequence[Node]) -> tuple[list[Node], list[Segment]]:
        """Those that have room and a parent, in the order of the segments' rows."""
        by_seq: dict[SequenceState, list[Node]] = {}
        for node in nodes:
            draft, branch = self._drafts.get(node.seq), node.branch
            if draft and branch[:-1] in draft.indices and len(draft.parents) < self._room:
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
