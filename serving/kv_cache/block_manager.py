"""Allocates the KV cache's pages to sequences, and keeps the prefix cache."""

from collections import OrderedDict
from collections.abc import Hashable
from itertools import count
from typing import Protocol

from serving.core.batch import PAGE_SIZE, pages_for
from serving.core.request import Request


class PageOwner(Protocol):
    """A sequence, in the target's KV cache or in a draft model's."""

    request: Request
    tokens: list[int]
    pages: list[int]
    prefix: list[Hashable]
    computed: int


class BlockManager:
    """Counts references to pages, and evicts the least recently used of those that are cached.

    A page gets a new serial number whenever it is given new content. A full page is cached under
    its tokens and the serial of the page before it. Serials are never reused, and keys hold the
    tokens themselves, so a hit is never a hash collision.
    """

    def __init__(self, pages: int, share_prefixes: bool) -> None:
        self.size = pages
        self.serials = [0] * pages
        self.shares_prefixes = share_prefixes
        self._next_serial = count(1)
        self._ref_counts = [0] * pages
        self._free = list(reversed(range(pages)))
        # Cached pages that nobody holds, in the order in which they will be evicted.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def has_place(self) -> bool:
        """Whether one more sequence could have what it needs beside pages."""
        return True

    def state_of(self, seq: PageOwner) -> int:
        """Return the slot of a sequence's recurrent states."""
        return 0

    def chunk(self, seq: PageOwner, most: int) -> int:
        """Count the tokens that a sequence is to prefill in one pass."""
        return min(len(seq.tokens) - seq.computed, most)

    def reuse_prefix(self, seq: PageOwner, before: int | None = None) -> None:
        """Give a sequence that has no pages each cached page before its last token, or this one."""
        end = len(seq.tokens) - 1 if before is None else before
        cached: list[int] = []
        while (len(cached) + 1) * PAGE_SIZE <= end:
            parent = self.serials[cached[-1]] if cached else None
            page = self._page_of.get(_key(seq, len(cached), parent))
            if page is None:
                break
            cached.append(page)
        for page in self._resumable(seq, cached):
            self._evictable.pop(page, None)
            self._ref_counts[page] += 1
            seq.pages.append(page)
            seq.prefix.append(self.serials[page])
            seq.computed += PAGE_SIZE

    def reserve(self, seq: PageOwner, slots: int) -> bool:
        """Grow a sequence to this many slots. Return False, with nothing changed, if it cannot."""
        missing = pages_for(slots) - len(seq.pages)
        if missing > self.available:
            return False
        for _ in range(missing):
            page = self._free.pop() if self._free else self._evict()
            self._ref_counts[page] = 1
            self.serials[page] = next(self._next_serial)
            seq.pages.append(page)
        return True

    def publish(self, seq: PageOwner) -> None:
        """Add to the prefix cache the pages that a sequence has filled with verified tokens."""
        while self.shares_prefixes and len(seq.prefix) < seq.computed // PAGE_SIZE:
            key = _key(seq, len(seq.prefix), seq.prefix[-1] if seq.prefix else None)
            self._cache(key, seq.pages[len(seq.prefix)])
            seq.prefix.append(self.serials[self._page_of[key]])

    def release(self, seq: PageOwner) -> None:
        """Take back all of a sequence's pages. Cached ones stay until their room is needed.

        A prefix is evicted from its end, and a background sequence's before any client's.
        """
        goes_first = seq.request.background
        for page in seq.pages if goes_first else reversed(seq.pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page] > 0:
                continue
            if page in self._key_of:
                self._evictable[page] = None
                self._evictable.move_to_end(page, last=not goes_first)
            else:
                self._free.append(page)
        seq.pages = []
        seq.prefix = []
        seq.computed = 0

    def forget_prefixes(self) -> None:
        """Empty the prefix cache."""
        self._free += self._evictable
        self._evictable.clear()
        self._page_of.clear()
        self._key_of.clear()

    def _evict(self) -> int:
        page = next(iter(self._evictable))
        del self._evictable[page]
        del self._page_of[self._key_of.pop(page)]
        return page

    def _resumable(self, seq: PageOwner, pages: list[int]) -> list[int]:
        """Return as many of a sequence's cached pages as it can go on from."""
        return pages

    def _cache(self, key: Hashable, page: int) -> None:
        if key not in self._page_of:  # another sequence may have computed the same page
            self._page_of[key] = page
            self._key_of[page] = key


def _key(seq: PageOwner, index: int, parent: Hashable | None) -> Hashable:
    """Make the cache key of a sequence's page, given the serial of the page before it."""
    root = (seq.request.scope, seq.request.cache_salt)
    return parent or root, tuple(seq.tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE])
