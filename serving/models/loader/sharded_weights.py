"""One tensor-parallel rank's part of a checkpoint."""

from dataclasses import replace

from torch import Tensor

from serving.distributed.sharding import Dimension, TensorSpec, scaled, shard_heads, split
from serving.models.loader.checkpoint import Checkpoint, Part
from serving.ops.quant.matrix import BLOCK, Matrix


class ShardedWeights:
    """Reads only this rank's slice of each tensor, as the family's `TensorSpec`s direct.

    The outputs of a row-parallel layer are summed over the ranks, so only the first has its bias.
    """

    def __init__(self, whole: Checkpoint, rank: int, ranks: int) -> None:
        spec = whole.spec
        self._whole = whole
        self._rank = rank
        self._ranks = ranks
        self._tensors = replace(spec, tied=False).tensors()
        heads, kv_heads = shard_heads(spec.heads, spec.kv_heads, ranks)[rank]
        self.spec = replace(
            spec,
            heads=len(heads),
            kv_heads=len(kv_heads),
            intermediate_size=len(split(spec.intermediate_size, ranks, BLOCK)[rank]),
            tied=False,  # the embedding and the output layer are sliced along different axes
        )

    def __contains__(self, name: str) -> bool:
        return name in self._whole and (self._rank == 0 or not self._is_summed_bias(name))

    def tensor(self, name: str) -> Tensor:
        return self._whole.tensor(*self._locate(name))

    def matrix(self, name: str) -> Matrix:
        return self._whole.matrix(*self._locate(name))

    def part_of(self, name: str) -> Part:
        """Return this rank's part of a tensor."""
        weight = self._weight_spec(name)
        if weight.sharded_by is None or self._is_summed_bias(name):
            return ()
        span = self._span(weight)
        return (*(slice(None),) * weight.axis, slice(span.start, span.stop))

    def _locate(self, name: str) -> tuple[str, Part]:
        """Return a tensor's name in the whole checkpoint, and this rank's part of it."""
        part = self.part_of(name)
        if name == f"{self.spec.output_module}.weight":
            name = f"{self._whole.spec.output_module}.weight"
        return name, part

    def _span(self, weight: TensorSpec) -> range:
        size, spec = weight.shape[weight.axis], self._whole.spec
        heads, kv_heads = weight.heads or (spec.heads, spec.kv_heads)
        match weight.sharded_by:
            case Dimension.QUERY_HEADS:
                return scaled(
                    shard_heads(heads, kv_heads, self._ranks)[self._rank][0], size // heads
                )
            case Dimension.KV_HEADS:
                return scaled(
                    shard_heads(heads, kv_heads, self._ranks)[self._rank][1], size // kv_heads
                )
            case Dimension.INTERMEDIATE:  # in whole blocks, so that int8 rounds as on one rank
                return split(size, self._ranks, BLOCK)[self._rank]
        return split(size, self._ranks)[self._rank]

    def _weight_spec(self, name: str) -> TensorSpec:
        """Look a tensor up. A bias is sharded as its layer's weight is."""
        return self._tensors[name.rpartition(".")[0] + ".weight"]

    def _is_summed_bias(self, name: str) -> bool:
        return name.endswith(".bias") and self._weight_spec(name).axis == 1
