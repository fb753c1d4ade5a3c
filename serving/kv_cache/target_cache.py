"""Holds what the target computes for each token: its keys, values and features."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from datastore.records import TRACED_FEATURES
from serving.core.batch import PAGE_SIZE, Segment, slots_of
from serving.core.sequence import SequenceState
from serving.kv_cache.block_manager import BlockManager
from serving.models.causal_lm import CausalLM


class TargetCache:
    """The target's KV cache, with each token's features stored in the same slot.

    So a prefix cache hit drafts and trains as well as a miss.
    """

    def __init__(self, target: CausalLM, block_manager: BlockManager, context: int) -> None:
        self.block_manager = block_manager
        self.context = context  # the most tokens in one sequence
        self.kv = target.new_cache(block_manager.size, context)
        self._target = target
        self._upload = target.backend.upload
        shape = (block_manager.size * PAGE_SIZE, target.spec.feature_size)
        self._features = torch.empty(shape, dtype=torch.bfloat16, device=target.backend.device)

    def features(self, *spans: tuple[SequenceState, int, int]) -> Tensor:
        """Gather the features of tokens `start` to `end` of each (sequence, start, end)."""
        slots = []
        for seq, start, end in spans:
            slots += slots_of(seq.pages, range(start, end))
        return self._features.index_select(0, self._upload(slots))

    def traced_features(self, seq: SequenceState) -> Tensor:
        return self.features((seq, max(seq.computed - TRACED_FEATURES, 0), seq.computed))

    def commit(
        self,
        segments: Mapping[SequenceState, Segment],
        paths: Mapping[SequenceState, Sequence[int]],
        features: Tensor,
    ) -> None:
        """Keep each segment's text and accepted path, and drop its rejected draft tokens.

        Accepted tokens move to consecutive slots. `features` are those of every row of the pass.
        """
        rows: list[int] = []
        from_slots: list[int] = []
        to_slots: list[int] = []
        first_row = 0
        for seq, segment in segments.items():
            kept = _kept_rows(segment, paths.get(seq, []))
            rows += [first_row + row for row in kept]
            from_slots += slots_of(seq.pages, [segment.start + row for row in kept])
            to_slots += slots_of(seq.pages, range(segment.start, segment.start + len(kept)))
            first_row += segment.count
            seq.computed += len(kept)
            self.block_manager.publish(seq)
        moves = [(old, new) for old, new in zip(from_slots, to_slots, strict=True) if old != new]
        if moves:
            self._target.move(self.kv, moves)
        if len(rows) < len(features):
            features = features.index_select(0, self._upload(rows))
        self._features.index_copy_(0, self._upload(to_slots), features.bfloat16())


def _kept_rows(segment: Segment, path: Sequence[int]) -> list[int]:
    """List a segment's rows of text, which end with the tree's root, and then the accepted path."""
    text_rows = segment.trunk - segment.start
    root = text_rows - 1
    return [*range(text_rows), *(root + row for row in path[1:])]
