"""Describes a tensor that a checkpoint stores as a part of another."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class View:
    """Some rows of a stored tensor: those from `start` to `stop` within every `period`."""

    name: str
    shape: tuple[int, ...]  # as it is stored
    start: int = 0
    stop: int | None = None
    period: int | None = None
    index: int | None = None  # along the first axis, where that is a stack of experts
    transposed: bool = False  # each matrix is stored as [inputs, outputs]

    def rows(self, count: int) -> Tensor:
        """Select among this many rows."""
        return (
            torch.arange(count).view(-1, self.period or count)[:, self.start : self.stop].flatten()
        )


def split_rows(name: str, sizes: dict[str, int], *other_axes: int) -> dict[str, View]:
    """Describe tensors that are stored one above the other, given the number of rows of each."""
    shape = (sum(sizes.values()), *other_axes)
    views, start = {}, 0
    for part, size in sizes.items():
        views[part] = View(name, shape, start, start + size)
        start += size
    return views
