"""What a back end offers to the models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

PAGE_SIZE = 16  # cache slots in a page


@dataclass(frozen=True, slots=True)
class Segment:
    """One sequence's part of a pass: `count` tokens, stored from index `start` of its pages.

    Indices below `trunk` are ordinary text, each at its own position. The rest form a tree that
    hangs from the trunk's end: `parents[i]` is the index before `trunk + i`, parents first.
    A token sees the trunk from `first` on, and its own branch.
    """

    pages: Sequence[int]
    start: int
    count: int
    trunk: int
    parents: Sequence[int] = ()
    first: int = 0

    def __post_init__(self) -> None:
        end = self.start + self.count
        assert 0 <= self.first <= self.start < end <= len(self.pages) * PAGE_SIZE
        assert end == self.trunk + len(self.parents)
        assert all(self.trunk - 1 <= p < i for i, p in enumerate(self.parents, self.trunk))

    def positions(self) -> list[int]:
        tree: list[int] = []
        for parent in self.parents:
            tree.append(self.trunk if parent < self.trunk else tree[parent - self.trunk] + 1)
        return [*range(self.start, self.trunk), *tree[max(self.start - self.trunk, 0) :]]


def slots_of(pages: Sequence[int], indices: Sequence[int]) -> list[int]:
    return [pages[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE for index in indices]


@dataclass(frozen=True)
class RMSNorm:
    """RMS normalisation."""

    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return torch.rms_norm(x, x.shape[-1:], self.weight, self.eps)


@dataclass(frozen=True)
class AttentionLayer:
    heads: int
    kv_heads: int
    head_dim: int
    rotary: Tensor  # [positions, cos | sin]
    window: int = 0  # 0: no sliding window
    q_norm: RMSNorm | None = None
    k_norm: RMSNorm | None = None


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor: ...


class LinearMaker(Protocol):
    def __call__(
        self,
        *weights: Tensor,
        bias: Tensor | None = None,
        norm: RMSNorm | None = None,
        gated: bool = False,
    ) -> Linear:
        """The layer `residual + norm(x) @ cat(weights).T + bias`.

        A gated layer takes the gate and up weights and gives `silu(gate) * up`.
        """


class KeyValueCache(Protocol):
    """Paged keys and values for a stack of attention layers."""

    def build_metadata(self, segments: Sequence[Segment]) -> Any:
        """Work out, once for all layers, what each token of a pass sees."""

    def run(
        self, layers: Callable[[Tensor, Any], Tensor], x: Tensor, metadata: Any, kind: int = 0
    ) -> Tensor:
        """`layers(x, plan)`, which must be one function for each `kind`. A back end may record it
        once for each shape, and then the result lasts only until the next call."""
        return layers(x, metadata)

    def attend(self, layer: int, qkv: Tensor, metadata: Any) -> Tensor:
        """Rotate and store the pass's keys and values, then attend. May overwrite `qkv`."""

    def store(self, layer: int, qkv: Tensor, metadata: Any) -> None:
        """`attend`, for tokens whose own output is not wanted."""

    def move(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy (from, to) slots in every layer. No pair reads what an earlier one wrote."""


class Backend(Protocol):
    """Layers take and give float32, and a token's result is the same bits in any batch."""

    name: str
    device: torch.device = torch.device("cpu")
    dtype: torch.dtype = torch.float32  # of the cache

    def upload(self, numbers: Sequence[int]) -> Tensor:
        """As int64 on the device, without waiting for it."""
        return torch.from_numpy(np.array(numbers, np.int64))

    def hold(self, tensor: Tensor) -> Tensor:
        """A weight, on the device and no longer tied to its file."""
        return tensor.to(self.device, copy=True)

    def synchronise(self) -> None:
        """Waits for all the work that is queued."""
        return

    def linears(self, *, int8: bool = False) -> LinearMaker: ...

    def cache(self, layers: Sequence[AttentionLayer], pages: int) -> KeyValueCache: ...
