"""The two ends of a language model: the token embedding and the output layer."""

from torch import Tensor

from serving.distributed.group import RankGroup
from serving.distributed.sharding import split
from serving.ops.base import Linear, Lookup


class Embedding:
    """Looks tokens up. Each rank holds some of the hidden dimensions of every token."""

    def __init__(self, shard: Lookup, hidden_size: int, group: RankGroup) -> None:
        self._shard = shard
        self._group = group
        self._shard_sizes = [len(part) for part in split(hidden_size, group.size)]

    def __call__(self, tokens: Tensor) -> Tensor:
        return self._group.all_gather_columns(self._shard(tokens), self._shard_sizes)


class LMHead:
    """Turns last hidden states into logits. Each rank computes a part of the vocabulary."""

    def __init__(self, shard: Linear, vocab_size: int, group: RankGroup) -> None:
        """`shard` includes the model's final norm."""
        self._shard = shard
        self._group = group
        self._shard_sizes = [len(part) for part in split(vocab_size, group.size)]

    def __call__(self, states: Tensor) -> Tensor:
        return self._group.all_gather_columns(self._shard(states), self._shard_sizes)
