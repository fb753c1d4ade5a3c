"""Where the nodes that a neural source has run stand in its cache, for one step."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from serving.core.sequence import Job
from serving.core.tree import Node
from serving.ops.base import Segment


@dataclass
class Draft:
    pages: Sequence[int]
    trunk: int
    indices: dict[tuple[int, ...], int]  # by branch
    parents: list[int] = field(default_factory=list)


class Branches:
    def __init__(self, room: int, first: int = 0) -> None:
        """Each job has `room` slots after its root's. Its rows see the cache from `first` on."""
        self._room, self._first = room, first
        self._drafts: dict[Job, Draft] = {}

    def open(self, job: Job, pages: Sequence[int], trunk: int) -> None:
        """The root is the last of `trunk` rows."""
        self._drafts[job] = Draft(pages, trunk, {(): trunk - 1})

    def release(self, job: Job) -> None:
        self._drafts.pop(job, None)

    def place(self, nodes: Sequence[Node]) -> tuple[list[Node], list[Segment]]:
        """Those that have room and a parent, in the order of the segments' rows."""
        by_job: dict[Job, list[Node]] = {}
        for node in nodes:
            draft, branch = self._drafts.get(node.job), node.branch
            if draft and branch[:-1] in draft.indices and len(draft.parents) < self._room:
                draft.indices[branch] = draft.trunk + len(draft.parents)
                draft.parents.append(draft.indices[branch[:-1]])
                by_job.setdefault(node.job, []).append(node)
        segments = []
        for job, own in by_job.items():
            draft = self._drafts[job]
            start = draft.trunk + len(draft.parents) - len(own)
            segments.append(
                Segment(draft.pages, start, len(own), draft.trunk, draft.parents, self._first)
            )
        return [node for own in by_job.values() for node in own], segments
