"""What the target leaves in each cache slot: keys, values and features."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from serving.core.sequence import SequenceState
from serving.kv_cache.block_manager import BlockManager
from serving.models.causal_lm import CausalLM
from serving.ops.base import PAGE_SIZE, Segment, slots_of


class TargetCache:
    """Features live beside the keys, so a prefix hit drafts and trains as well as a miss."""

    def __init__(self, target: CausalLM, pool: BlockManager, context: int) -> None:
        self.block_manager, self.context, self._target = pool, context, target
        self.kv = target.new_cache(pool.size, context)
        self._upload = target.backend.upload
        shape = (pool.size * PAGE_SIZE, 4 * target.spec.hidden_size)
        self._features = torch.empty(shape, dtype=torch.bfloat16, device=target.backend.device)

    def features(self, *spans: tuple[SequenceState, int, int]) -> Tensor:
        """Of the tokens from `start` to `end` of each (job, start, end)."""
        slots = [slot for seq, a, b in spans for slot in slots_of(seq.pages, range(a, b))]
        return self._features.index_select(0, self._upload(slots))

    def commit(
        self,
        segments: Mapping[SequenceState, Segment],
        kept: Mapping[SequenceState, Sequence[int]],
        features: Tensor,
    ) -> None:
        """Keeps these rows of each job's segment as its next tokens, closing the gaps between."""
        rows: list[int] = []
        sources: list[int] = []
        targets: list[int] = []
        first = 0
        for seq, segment in segments.items():
            own = kept[seq]
            rows += [first + row for row in own]
            sources += slots_of(seq.pages, [segment.start + row for row in own])
            targets += slots_of(seq.pages, range(segment.start, segment.start + len(own)))
            first += segment.count
            seq.computed += len(own)
            self.block_manager.publish(seq)
        if moves := [(a, b) for a, b in zip(sources, targets, strict=True) if a != b]:
            self._target.move(self.kv, moves)
        if len(rows) < len(features):
            features = features.index_select(0, self._upload(rows))
        self._features.index_copy_(0, self._upload(targets), features.bfloat16())
