"""Attention metadata for the Triton kernels: one int32 array, padded to one of a few shapes.

One array needs one copy to the device, and few shapes need few CUDA graphs.
"""

from array import array
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from serving.core.batch import Segment, pages_for
from serving.ops.base import AttentionMetadata

# Context positions that one program attends to (split-KV). Fixed, since it orders the sums.
SPLIT = 1024
FIELDS = 4  # integers that describe a row, or a tile
NO_TREE = 1 << 30  # the trunk's length, for a tile that has no draft tokens
PADDING_ROW = (-1, 0, 0, 0)
PADDING_TILE = (0, 0, 0, 0)


@dataclass(frozen=True)
class PaddedShape:
    """The sizes of a pass's launch grids. Passes of one shape share a CUDA graph."""

    rows: int
    tiles: int
    splits: int


@dataclass(frozen=True)
class CudaAttentionMetadata(AttentionMetadata):
    shape: PaddedShape
    buffer: Tensor  # `rows`, `tiles` and `lists`, end to end

    @property
    def rows(self) -> Tensor:
        """For each row: its position (-1 for padding), its index less its position, and where in
        `lists` its page table and its branch start."""
        return self.buffer[: FIELDS * self.shape.rows].view(-1, FIELDS)

    @property
    def tiles(self) -> Tensor:
        """For each tile of one sequence's rows: its first row, its count of rows (0 for padding),
        and its segment's `first` and `trunk`."""
        start = FIELDS * self.shape.rows
        return self.buffer[start : start + FIELDS * self.shape.tiles]

    @property
    def lists(self) -> Tensor:
        """Page tables and branches. A branch is the indices of a draft token's path in its tree."""
        return self.buffer[FIELDS * (self.shape.rows + self.shape.tiles) :]

    def rewind(self, by: Tensor) -> None:
        """Move each row of a pass without trees back, by amounts that only the device knows."""
        self.rows[: len(by), 0].sub_(by)

    def advance(self) -> None:
        """Move each row of a pass without trees on by one position. Padding stays as it is."""
        positions = self.rows[:, 0]
        positions.add_(positions >= 0)


def build_host_metadata(
    segments: Sequence[Segment], tile_rows: int, runs: bool = False
) -> CudaAttentionMetadata:
    """Build a pass's metadata in main memory, for tiles of up to `tile_rows` rows.

    With `runs`, for recurrent layers, the number before each page table says where its run starts.
    """
    rows, tiles, lists = array("i"), array("i"), array("i")
    row_count = longest_context = records = 0
    for segment in segments:
        end = segment.start + segment.count
        if runs:
            lists.extend([*_run(segment, row_count, records), len(lists)])
            records += len(segment.parents)
        page_table_at = len(lists)
        lists.extend(segment.pages[: pages_for(end)])
        for offset in range(0, segment.count, tile_rows):
            size = min(tile_rows, segment.count - offset)
            has_tree = segment.start + offset + size > segment.trunk
            trunk = segment.trunk if has_tree else NO_TREE
            tiles.extend((row_count + offset, size, segment.first, trunk))
        branches: dict[int, list[int]] = {}
        for index, parent in enumerate(segment.parents, segment.trunk):
            branches[index] = [*branches.get(parent, ()), index]
        for index, position in enumerate(segment.positions(), segment.start):
            rows.extend((position, index - position, page_table_at, len(lists)))
            lists.extend(branches.get(index, ()))
        row_count += segment.count
        longest_context = max(longest_context, end)

    tile_count = len(tiles) // FIELDS
    shape = PaddedShape(
        rows=_padded_rows(row_count),
        tiles=_next_power(4, tile_count),
        splits=_next_power(4, -(-longest_context // SPLIT)),
    )
    rows.extend(PADDING_ROW * (shape.rows - row_count))
    tiles.extend(PADDING_TILE * (shape.tiles - tile_count))
    return CudaAttentionMetadata(shape, torch.frombuffer(rows + tiles + lists, dtype=torch.int32))


def usual_shapes(max_rows: int, tile_rows: int, context: int) -> list[PaddedShape]:
    """List the shapes of all passes up to these sizes, the largest first."""
    splits = {_next_power(4, count) for count in range(1, -(-context // SPLIT) + 1)}
    shapes = {
        PaddedShape(_padded_rows(rows), _next_power(4, tiles), own_splits)
        for rows in range(1, max_rows + 1)
        for tiles in range(-(-rows // tile_rows), rows + 1)
        for own_splits in splits
    }
    return sorted(shapes, key=astuple, reverse=True)


def padding_only(shape: PaddedShape) -> Tensor:
    """Return the metadata of a pass that reads and writes no slot of the cache."""
    return torch.tensor(PADDING_ROW * shape.rows + PADDING_TILE * shape.tiles, dtype=torch.int32)


def _padded_rows(rows: int) -> int:
    return _next_power(2, rows) if rows <= 64 else -(-rows // 64) * 64


def _run(segment: Segment, first_row: int, first_record: int) -> list[int]:
    """List the fields that recurrent.py names, each row's parent, and then the rows to step over.

    Rows count from the segment's first. The steps are the text, and then each whole branch.
    """
    text_rows = segment.trunk - segment.start
    parents = [*range(-1, text_rows - 1), *(each - segment.start for each in segment.parents)]
    branches: dict[int, list[int]] = {}
    for row in range(text_rows, segment.count):
        branches[row] = [*branches.get(parents[row], ()), row]
    steps = list(range(text_rows))
    for leaf in sorted(branches.keys() - set(parents)):
        steps += branches[leaf]
    fields = [first_row, segment.count, text_rows, segment.state, segment.start == 0, first_record]
    return [*fields, len(steps), *parents, *steps]


def _next_power(base: int, least: int) -> int:
    power = 1
    while power < least:
        power *= base
    return power
