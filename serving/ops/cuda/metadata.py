"""What each row of a pass sees, as one array of int32 that is padded to one of a few shapes."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from serving.core.batch import PAGE_SIZE, Segment
from serving.ops.base import AttentionMetadata

SPLIT = 1024  # positions that one program attends to. Fixed, since it orders the sums
NO_TREE = 1 << 30


@dataclass(frozen=True)
class Shape:
    rows: int
    tiles: int
    splits: int


@dataclass(frozen=True)
class CudaAttentionMetadata(AttentionMetadata):
    shape: Shape
    numbers: Tensor

    @property
    def rows(self) -> Tensor:
        """[row, 4]: position (-1 for padding), index less position, and where in `lists` its page
        table starts and its branch does: the index of each of its ancestors past the trunk."""
        return self.numbers[: 4 * self.shape.rows].view(-1, 4)

    @property
    def tiles(self) -> Tensor:
        """[tile, 4]: first row, count of rows (0 for padding), its segment's first and trunk."""
        return self.numbers[4 * self.shape.rows :][: 4 * self.shape.tiles]

    @property
    def lists(self) -> Tensor:
        return self.numbers[4 * (self.shape.rows + self.shape.tiles) :]

    def rewind(self, by: Tensor) -> None:
        """Moves each row of a plan without trees back, by amounts that only the device knows."""
        self.rows[: len(by), 0].sub_(by)


def _power(base: int, least: int) -> int:
    size = 1
    while size < least:
        size *= base
    return size


def build_host_metadata(segments: Sequence[Segment], tile_rows: int) -> CudaAttentionMetadata:
    """On the host."""
    rows, tiles, lists, longest = array("i"), array("i"), array("i"), 0
    for segment in segments:
        table, end, trunk = len(lists), segment.start + segment.count, segment.trunk
        lists.extend(segment.pages[: -(-end // PAGE_SIZE)])
        for offset in range(0, segment.count, tile_rows):
            size = min(tile_rows, segment.count - offset)
            tiles.extend((len(rows) // 4 + offset, size, segment.first))
            tiles.append(trunk if segment.start + offset + size > trunk else NO_TREE)
        branches: dict[int, list[int]] = {}
        for index, parent in enumerate(segment.parents, trunk):
            branches[index] = [*branches.get(parent, ()), index]
        for index, position in enumerate(segment.positions(), segment.start):
            rows.extend((position, index - position, table, len(lists)))
            lists.extend(branches.get(index, ()))
        longest = max(longest, end)
    count = len(rows) // 4
    shape = Shape(
        _power(2, count) if count <= 64 else -(-count // 64) * 64,
        _power(4, len(tiles) // 4),
        _power(4, -(-longest // SPLIT)),
    )
    rows.extend((-1, 0, 0, 0) * (shape.rows - count))
    tiles.extend([0] * (4 * shape.tiles - len(tiles)))
    return CudaAttentionMetadata(shape, torch.frombuffer(rows + tiles + lists, dtype=torch.int32))
