"""Linear layers that span ranks."""

from dataclasses import dataclass

from torch import Tensor

from serving.distributed.group import RankGroup
from serving.ops.base import Linear


@dataclass(frozen=True)
class RowParallelLinear:
    """Multiplies this rank's share of the inputs, and sums the results of all ranks."""

    shard: Linear
    group: RankGroup

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        own_residual = residual if self.group.rank == 0 else None  # it must be added only once
        return self.group.all_reduce(self.shard(x, own_residual))
