"""What every back end's cache does alike: recurrent states, and the pages of sliding windows."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from serving.core.batch import PAGE_SIZE, Segment, pages_for
from serving.ops.base import (
    AttentionLayer,
    CacheExtras,
    CacheLayer,
    KeyValueCache,
    Metadata,
    RecurrentLayer,
)


class PagedCache(KeyValueCache[Metadata]):
    def __init__(
        self,
        layers: Sequence[CacheLayer],
        pages: int,
        extras: CacheExtras,
        zeros: Callable[[tuple[int, ...]], Tensor],
    ) -> None:
        """`zeros` allocates float32 on the back end's device."""
        self.layers = layers
        self.pages = pages
        self.extras = extras
        self.owners = {  # the layers that store keys and values, by index
            index: layer
            for index, layer in enumerate(layers)
            if isinstance(layer, AttentionLayer) and layer.borrows_from is None
        }
        # Where the sliding-window layers keep each page, if they have fewer than the others.
        self._page_map = zeros((pages,)).view(torch.int32) if extras.window_pages else None

        recurrent = {i: each for i, each in enumerate(layers) if isinstance(each, RecurrentLayer)}
        sizes = [layer.state_size for layer in recurrent.values()]
        self._slots = zeros((extras.states, max(sum(sizes), 1)))
        # For each recurrent layer: [slot, state], and its inputs for the last pass's draft tokens.
        self.states = dict(zip(recurrent, self._slots.split(sizes or [1], 1), strict=False))
        self.records = {
            index: zeros((extras.draft_rows + 1, layer.inputs))
            for index, layer in recurrent.items()
        }

    def pages_of(self, layer: AttentionLayer) -> int:
        return (layer.window and self.extras.window_pages) or self.pages

    def page_map_of(self, layer: AttentionLayer) -> Tensor | None:
        return self._page_map if layer.window else None

    def own_slots(self, layer: AttentionLayer, slots: Tensor) -> Tensor:
        """Translate the cache's slots into those of one layer."""
        page_map = self.page_map_of(layer)
        if page_map is None:
            return slots
        return page_map[slots // PAGE_SIZE].long() * PAGE_SIZE + slots % PAGE_SIZE

    def check_states(self, segments: Sequence[Segment]) -> None:
        """Refuse a pass that the recurrent layers cannot run."""
        if not self.states:
            return
        slots = {segment.state for segment in segments}
        if len(slots) < len(segments) or min(slots) < 0 or max(slots) >= self.extras.states:
            raise ValueError("each segment needs a recurrent state of its own")
        if any(segment.start >= segment.trunk for segment in segments):
            raise ValueError("a recurrent layer cannot continue a tree")
        if sum(len(segment.parents) for segment in segments) > self.extras.draft_rows:
            raise ValueError("the pass has more draft tokens than the cache was made for")

    def map_pages(self, pairs: Sequence[tuple[int, int]]) -> None:
        assert self._page_map is not None
        assert all(0 <= place < self.extras.window_pages for _, place in pairs)
        pages, places = self.upload(torch.tensor(pairs).T.contiguous())
        self._page_map.index_copy_(0, pages, places.int())

    def copy_states(self, pairs: Sequence[tuple[int, int]]) -> None:
        for source, target in pairs:
            self._slots[target].copy_(self._slots[source])

    def advance_states(self, paths: Sequence[tuple[int, Sequence[int]]]) -> None:
        # As text that is not at the start of its sequence. Nothing reads the pages.
        segments = [
            Segment([0] * pages_for(1 + len(rows)), 1, len(rows), 1 + len(rows), state=state)
            for state, rows in paths
        ]
        metadata = self.build_metadata(segments)
        rows = self.upload(torch.tensor([row for _, rows in paths for row in rows]))
        for index, records in self.records.items():
            self.attend(index, records.index_select(0, rows), metadata)

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor
