"""Divides a model's heads, neurons and vocabulary among tensor-parallel ranks."""

from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise

from conf.errors import UserError


class Dimension(Enum):
    """A dimension of a model that is divided among the ranks."""

    QUERY_HEADS = auto()
    KV_HEADS = auto()
    INTERMEDIATE = auto()
    HIDDEN = auto()
    VOCABULARY = auto()


@dataclass(frozen=True)
class TensorSpec:
    """A checkpoint tensor's shape, and how tensor parallelism shards it."""

    shape: tuple[int, ...]
    sharded_by: Dimension | None = None  # None: every rank holds all of it
    axis: int = 0  # a matrix is [outputs, inputs], so 0 is column-parallel and 1 row-parallel
    heads: tuple[int, int] | None = None  # its layer's query and key heads, if not the model's


def split(total: int, parts: int, unit: int = 1) -> list[range]:
    """Split `range(total)` as evenly as multiples of `unit` allow.

    Later parts are the larger, since the first rank also schedules and drafts.
    """
    if total < unit * parts:
        unit = 1
    units = -(-total // unit)
    edges = [min(units * part // parts * unit, total) for part in range(parts + 1)]
    return [range(start, end) for start, end in pairwise(edges)]


def shard_heads(heads: int, kv_heads: int, ranks: int) -> list[tuple[range, range]]:
    """Return each rank's query heads and key-value heads.

    With more ranks than key-value heads, several ranks hold the same one and divide its queries.
    """
    if ranks > heads:
        raise UserError(f"tensor_parallel={ranks} is more than the model's {heads} heads")
    group_size = heads // kv_heads
    if ranks <= kv_heads:
        return [(scaled(own, group_size), own) for own in split(kv_heads, ranks)]
    shards = []
    for kv_head, holders in enumerate(reversed(split(ranks, kv_heads))):
        first = kv_head * group_size
        for own in split(group_size, len(holders)):
            shards.append((range(first + own.start, first + own.stop), range(kv_head, kv_head + 1)))
    return shards


def scaled(span: range, factor: int) -> range:
    """Return the elements that a range of heads covers, at `factor` elements a head."""
    return range(span.start * factor, span.stop * factor)
