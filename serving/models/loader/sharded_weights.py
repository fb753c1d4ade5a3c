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
        heads, kv_heads = shard_heads(spec.heads, spec.kv_heads, ranks)[rank]
        # In whole blocks, so that int8 rounds as it does on one rank.
        neurons = split(spec.intermediate_size, ranks, BLOCK)[rank]
        self._spans = {
            Dimension.QUERY_HEADS: scaled(heads, spec.head_dim),
            Dimension.KV_HEADS: scaled(kv_heads, spec.head_dim),
            Dimension.INTERMEDIATE: neurons,
            Dimension.HIDDEN: split(spec.hidden_size, ranks)[rank],
            Dimension.VOCABULARY: split(spec.vocab_size, ranks)[rank],
        }
        self.spec = replace(
            spec,
            heads=len(heads),
            kv_heads=len(kv_heads),
            intermediate_size=len(neurons),
            tied=False,  # the embedding and the output layer are sliced along different axes
        )
        self._tensors = self.spec.tensors()

    def __contains__(self, name: str) -> bool:
        return name in self._whole and (self._rank == 0 or not self._is_summed_bias(name))

    def tensor(self, name: str) -> Tensor:
        return self._whole.tensor(*self._locate(name))

    def matrix(self, name: str) -> Matrix:
        return self._whole.matrix(*self._locate(name))

    def _locate(self, name: str) -> tuple[str, Part]:
        """Return a tensor's name in the whole checkpoint, and this rank's part of it."""
        weight = self._weight_spec(name)
        if weight.sharded_by is None or self._is_summed_bias(name):
            return name, ()
        if name == f"{self.spec.output_module}.weight":
            name = f"{self._whole.spec.output_module}.weight"
        span = self._spans[weight.sharded_by]
        leading_axes = (slice(None),) * weight.axis
        return name, (*leading_axes, slice(span.start, span.stop))

    def _weight_spec(self, name: str) -> TensorSpec:
        """Look a tensor up. A bias is sharded as its layer's weight is."""
        return self._tensors.get(name) or self._tensors[name.removesuffix("bias") + "weight"]

    def _is_summed_bias(self, name: str) -> bool:
        return name.endswith(".bias") and self._weight_spec(name).axis == 1
