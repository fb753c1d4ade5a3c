"""Lays out a pass's tokens for the attention kernel, and divides their attention into tasks."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from ctypes import addressof

from serving.core.batch import PAGE_SIZE, Segment
from serving.ops.base import AttentionMetadata
from serving.ops.cpu import native

GROUP_ROWS = 8  # tokens of one sequence in a task that covers all their positions
# A longer segment is a prompt, which has tasks enough without one for each chunk.
MAX_SPLIT_ROWS = 32
CHUNK_TASK_ROWS = 32  # tokens, of any sequences, in a task that covers one chunk


class CpuAttentionMetadata(AttentionMetadata):
    """Owns a `Batch` of csrc/ops.h, and the arrays that it points to."""

    def __init__(self, segments: Sequence[Segment], chunk: int, runs: bool = False) -> None:
        """`chunk` is the number of positions in one softmax. Recurrent layers need `runs`."""
        self.tokens = 0
        self._chunk = chunk
        self._partials = 0
        self.task_count = 0
        self._rows = array("i")
        self._groups = array("i")
        self._tasks = array("i")
        self._lists = array("i")
        self._runs = array("i")
        if runs:
            self._add_runs(segments)
        # The rows that attend to each chunk, by its number and its pages.
        self._chunk_rows: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for segment in segments:
            self._add_segment(segment)
        for (number, *_), rows in self._chunk_rows.items():
            for start in range(0, len(rows), CHUNK_TASK_ROWS):
                some = rows[start : start + CHUNK_TASK_ROWS]
                self._add_task(number * chunk, (number + 1) * chunk, some, partial=number)
        group_count = len(self._groups)
        self._groups.append(self.tokens)
        arrays = (self._rows, self._groups, self._tasks, self._lists, self._runs)
        addresses = [each.buffer_info()[0] for each in arrays]
        counts = group_count, self.task_count, self._partials, len(segments) if runs else 0
        self._batch = native.Batch(*addresses, *counts)
        self.address = addressof(self._batch)

    def _add_runs(self, segments: Sequence[Segment]) -> None:
        row = record = 0
        for segment in segments:
            rows = (row, segment.count, segment.trunk - segment.start)
            self._runs.extend((*rows, len(self._lists), segment.state, segment.start == 0, record))
            self._lists.extend(parent - segment.start for parent in segment.parents)
            row += segment.count
            record += len(segment.parents)

    def _add_segment(self, segment: Segment) -> None:
        rows = range(self.tokens, self.tokens + segment.count)
        positions = segment.positions()
        end = max(positions) + 1
        chunks = -(-end // self._chunk)
        partials = chunks if segment.count <= MAX_SPLIT_ROWS else 1

        pages_at = len(self._lists)
        self._lists.extend(segment.pages)
        parents_at = len(self._lists)
        self._lists.extend(segment.parents)
        shared = (segment.first, segment.trunk, pages_at, parents_at)
        for index, position in enumerate(positions, segment.start):
            self._rows.extend((position, index, *shared, self._partials, partials))
            self._partials += partials
        self._groups.extend(rows[::GROUP_ROWS])
        self.tokens += segment.count

        if partials == 1:
            for start in range(0, segment.count, GROUP_ROWS):
                self._add_task(0, end, rows[start : start + GROUP_ROWS], partial=0)
            return
        chunk_pages = self._chunk // PAGE_SIZE
        for number in range(chunks):
            if (number + 1) * self._chunk <= segment.trunk:
                key = (number, *segment.pages[number * chunk_pages : (number + 1) * chunk_pages])
            else:  # it holds this sequence's own tree, so no other may join it
                key = (number, rows.start)
            self._chunk_rows[key] += rows

    def _add_task(self, begin: int, end: int, rows: Sequence[int], partial: int) -> None:
        self._tasks.extend((begin, end, len(self._lists), len(rows), partial))
        self._lists.extend(rows)
        self.task_count += 1
