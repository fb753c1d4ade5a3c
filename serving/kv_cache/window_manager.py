"""Lets sliding-window layers give back the pages that have left the window."""

from collections.abc import Hashable, Mapping
from itertools import islice

from serving.core.batch import PAGE_SIZE, pages_for
from serving.kv_cache.block_manager import BlockManager, PageOwner

RECLAIMED_SHARE = 8  # one in this many places is taken back at a time


class WindowBlockManager(BlockManager):
    """Maps pages to the fewer *places* that the sliding-window layers have.

    A page that has left every window keeps its place until that is needed. A cached prefix can be
    reused only as far as a point whose whole window still has its places.
    """

    def __init__(
        self, pages: int, share_prefixes: bool, *, window: int, places: int, max_owners: int
    ) -> None:
        """`places` must be enough for the windows of `max_owners` sequences, and for one pass."""
        super().__init__(pages, share_prefixes)
        self._window = window
        self._max_owners = max_owners
        self._owners: set[PageOwner] = set()
        self._free_places = list(reversed(range(places)))
        self._reclaimed = max(places // RECLAIMED_SHARE, 1)
        self._place_of: dict[int, int] = {}  # the oldest first

    @property
    def has_place(self) -> bool:
        return len(self._owners) < self._max_owners

    def reserve(self, seq: PageOwner, slots: int) -> bool:
        if not (seq in self._owners or self.has_place) or not super().reserve(seq, slots):
            return False
        self._owners.add(seq)
        return True

    def map_pages(self, ends: Mapping[PageOwner, int]) -> list[tuple[int, int]]:
        """Find places for what each sequence may write, up to its end. Return the new pairs."""
        written = [
            page
            for seq, end in ends.items()
            for page in seq.pages[seq.computed // PAGE_SIZE : pages_for(end)]
        ]
        new = [page for page in written if page not in self._place_of]
        if len(new) > len(self._free_places):
            needed = set(written)
            for seq in self._owners:
                needed.update(self._window_of(seq.pages, seq.computed))
            unneeded = (page for page in self._place_of if page not in needed)
            for page in list(islice(unneeded, max(len(new), self._reclaimed))):
                self._free_places.append(self._place_of.pop(page))
        for page in new:
            self._place_of[page] = self._free_places.pop()
        return [(page, self._place_of[page]) for page in new]

    def release(self, seq: PageOwner) -> None:
        super().release(seq)
        self._owners.discard(seq)

    def _resumable(self, seq: PageOwner, pages: list[int]) -> list[int]:
        if not self.has_place:
            return []
        count = len(pages)
        while gaps := [
            index
            for index in self._window_of(list(range(count)), count * PAGE_SIZE)
            if pages[index] not in self._place_of
        ]:
            count = gaps[0]
        if count:
            self._owners.add(seq)
        return pages[:count]

    def _cache(self, key: Hashable, page: int) -> None:
        """Cache a page, even in place of an equal one if that has lost its place."""
        old = self._page_of.get(key)
        if old is not None and old not in self._place_of:
            self.serials[page] = self.serials[old]  # by which the pages after it are found
            del self._page_of[self._key_of.pop(old)]
            if old in self._evictable:
                del self._evictable[old]
                self._free.append(old)
        super()._cache(key, page)

    def _window_of(self, pages: list[int], length: int) -> list[int]:
        return pages[max(length - self._window, 0) // PAGE_SIZE : pages_for(length)]
