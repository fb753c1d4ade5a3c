"""Holds what the target computes for each token: its keys, values and features."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from datastore.records import TRACED_FEATURES
from serving.core.batch import PAGE_SIZE, Segment, slots_of
from serving.core.schedule import ScheduledBatch
from serving.core.sequence import SequenceState
from serving.kv_cache.block_manager import BlockManager
from serving.kv_cache.recurrent_manager import RecurrentBlockManager
from serving.kv_cache.window_manager import WindowBlockManager
from serving.models.causal_lm import CausalLM
from serving.ops.base import NO_EXTRAS, CacheExtras


class TargetCache:
    """The target's KV cache, with each token's features stored in the same slot.

    So a prefix cache hit drafts and trains as well as a miss.
    """

    def __init__(
        self,
        target: CausalLM,
        block_manager: BlockManager,
        context: int,
        extras: CacheExtras = NO_EXTRAS,
    ) -> None:
        self.block_manager = block_manager
        self.context = context  # the most tokens in one sequence
        self.kv = target.new_cache(block_manager.size, context, extras)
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

    def prepare(self, batch: ScheduledBatch, draft_tokens: int) -> None:
        """Give a batch its cached recurrent states, or its sliding windows' pages."""
        manager = self.block_manager
        if isinstance(manager, RecurrentBlockManager):
            self._copy_states(manager)
        elif isinstance(manager, WindowBlockManager):
            tokens = batch.num_tokens.items()
            pairs = manager.map_pages({seq: seq.computed + n + draft_tokens for seq, n in tokens})
            if pairs:
                self._target.executor.call(self.kv.map_pages, pairs)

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
        moves: list[tuple[int, int]] = []
        to_slots: list[int] = []
        first_row = 0
        for seq, segment in segments.items():
            kept = _kept_rows(segment, paths.get(seq, []))
            rows += [first_row + row for row in kept]
            slots = slots_of(seq.pages, range(segment.start, segment.start + len(kept)))
            to_slots += slots
            if kept and kept[-1] >= len(kept):  # the path has left the tree's first branch
                old_slots = slots_of(seq.pages, [segment.start + row for row in kept])
                moves += [
                    (old, new) for old, new in zip(old_slots, slots, strict=True) if old != new
                ]
            first_row += segment.count
            seq.computed += len(kept)
            self.block_manager.publish(seq)
        if moves:
            self._target.move(self.kv, moves)
        if len(rows) < len(features):
            features = features.index_select(0, self._upload(rows))
        self._features.index_copy_(0, self._upload(to_slots), features.bfloat16())
        if isinstance(self.block_manager, RecurrentBlockManager):
            self._advance_states(self.block_manager, segments, paths)

    def _advance_states(
        self,
        manager: RecurrentBlockManager,
        segments: Mapping[SequenceState, Segment],
        paths: Mapping[SequenceState, Sequence[int]],
    ) -> None:
        """Take each state over its accepted path, pausing at a page's end for a snapshot."""
        before, after = [], []
        first_record = 0
        for seq, segment in segments.items():
            records = [first_record + row - 1 for row in paths.get(seq, [])[1:]]
            first_record += len(segment.parents)
            page_end = seq.computed // PAGE_SIZE * PAGE_SIZE
            pause = 0
            if page_end >= segment.trunk:
                pause = page_end - segment.trunk
                manager.snapshot(seq, page_end, in_reply=page_end > seq.prompt_length)
            before.append((segment.state, records[:pause]))
            after.append((segment.state, records[pause:]))
        self._advance(before)
        self._copy_states(manager)
        self._advance(after)

    def _advance(self, paths: list[tuple[int, list[int]]]) -> None:
        if paths := [(state, records) for state, records in paths if records]:
            self._target.executor.call(self.kv.advance_states, paths)

    def _copy_states(self, manager: RecurrentBlockManager) -> None:
        if copies := manager.take_copies():
            self._target.executor.call(self.kv.copy_states, copies)


def _kept_rows(segment: Segment, path: Sequence[int]) -> list[int]:
    """List a segment's rows of text, which end with the tree's root, and then the accepted path."""
    text_rows = segment.trunk - segment.start
    root = text_rows - 1
    return [*range(text_rows), *(root + row for row in path[1:])]
