"""One rank's part of a target's weights."""

from dataclasses import replace
from itertools import pairwise

from torch import Tensor

from conf.errors import UserError
from serving.models.loader.checkpoint import Checkpoint
from serving.models.spec import ModelSpec
from serving.ops.quant.int8 import BLOCK


def split(total: int, parts: int, unit: int = 1) -> list[range]:
    """As evenly as whole units allow. Later parts are larger: the first rank has more to do."""
    unit = unit if total >= unit * parts else 1
    units = -(-total // unit)
    edges = [min(units * part // parts * unit, total) for part in range(parts + 1)]
    return [range(start, end) for start, end in pairwise(edges)]


def shard_heads(spec: ModelSpec, ranks: int) -> list[tuple[range, range]]:
    """Each rank's query heads and key-value heads. With more ranks than the latter, some ranks hold
    the same one and share out its queries."""
    if ranks > spec.heads:
        raise UserError(f"tensor_parallel={ranks} is more than the model's {spec.heads} heads")
    sharing = spec.heads // spec.kv_heads
    if ranks <= spec.kv_heads:
        return [(_times(own, sharing), own) for own in split(spec.kv_heads, ranks)]
    return [
        (range(head * sharing + own.start, head * sharing + own.stop), range(head, head + 1))
        for head, holders in enumerate(reversed(split(ranks, spec.kv_heads)))
        for own in split(sharing, len(holders))
    ]


def _times(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


class ShardedWeights:
    """Reads only its own part of each tensor. The outputs of `o_proj` and `down_proj` are terms of
    a sum, whose bias is the first rank's. The embedding and the logits are split by columns."""

    def __init__(self, whole: Checkpoint, rank: int, ranks: int) -> None:
        spec, self._whole, self._first = whole.spec, whole, rank == 0
        heads, kv_heads = shard_heads(spec, ranks)[rank]
        neurons = split(spec.intermediate_size, ranks, BLOCK)[
            rank
        ]  # so that int8 rounds as on one rank
        self.spec = replace(
            spec,
            heads=len(heads),
            kv_heads=len(kv_heads),
            intermediate_size=len(neurons),
            tied=False,  # the two ends are cut along different axes
        )
        queries, keys = _times(heads, spec.head_dim), _times(kv_heads, spec.head_dim)
        self._cuts = {
            "embed_tokens": (1, split(spec.hidden_size, ranks)[rank]),
            "q_proj": (0, queries),
            "k_proj": (0, keys),
            "v_proj": (0, keys),
            "o_proj": (1, queries),
            "gate_proj": (0, neurons),
            "up_proj": (0, neurons),
            "down_proj": (1, neurons),
            "lm_head": (0, split(spec.vocab_size, ranks)[rank]),
        }

    def __contains__(self, name: str) -> bool:
        shared_bias = name.endswith(("o_proj.bias", "down_proj.bias"))
        return name in self._whole and (self._first or not shared_bias)

    def tensor(self, name: str) -> Tensor:
        *_, layer, kind = name.split(".")
        axis, span = self._cuts.get(layer, (0, None))
        if span is None or (axis and kind == "bias"):
            return self._whole.tensor(name)
        stored = self._whole.spec.output_name if layer == "lm_head" else name
        return self._whole.tensor(stored, (*[slice(None)] * axis, slice(span.start, span.stop)))
