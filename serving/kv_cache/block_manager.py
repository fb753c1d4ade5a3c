"""Who holds which cache page, and which pages can be reused for an equal prefix."""

from collections.abc import Hashable
from itertools import count
from typing import Protocol

from serving.core.batch import PAGE_SIZE
from serving.core.request import Request


class PageOwner(Protocol):
    """A job, or its shadow in a small model's cache."""

    request: Request
    tokens: list[int]
    pages: list[int]
    prefix: list[Hashable]
    computed: int


class BlockManager:
    """A full page is known by the tokens in it and the serial of the page before it.

    Serials are never reused and keys hold the tokens themselves, so a hit is never a collision.
    """

    def __init__(self, pages: int, share_prefixes: bool) -> None:
        self.size = pages
        self.serials = [0] * pages  # changes whenever a page is given new content
        self.shares_prefixes = share_prefixes
        self._next_serial = count(1)
        self._holders = [0] * pages
        self._blank = list(reversed(range(pages)))
        self._idle: dict[int, None] = {}  # reusable pages that nobody holds, the oldest first
        self._page_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def reuse_prefix(self, seq: PageOwner) -> None:
        """Gives a job without pages every known page before its last token."""
        while seq.computed + PAGE_SIZE < len(seq.tokens):
            page = self._page_of.get(self._next_key(seq))
            if page is None:
                return
            self._idle.pop(page, None)
            self._holders[page] += 1
            seq.pages.append(page)
            seq.prefix.append(self.serials[page])
            seq.computed += PAGE_SIZE

    def reserve(self, seq: PageOwner, slots: int) -> bool:
        """Grows a job to this many slots, or changes nothing."""
        missing = -(-slots // PAGE_SIZE) - len(seq.pages)
        if missing > self.available:
            return False
        for _ in range(missing):
            page = self._blank.pop() if self._blank else self._evict()
            self._holders[page], self.serials[page] = 1, next(self._next_serial)
            seq.pages.append(page)
        return True

    def publish(self, seq: PageOwner) -> None:
        """Offers the pages that a job has filled with verified tokens to later jobs."""
        while self.shares_prefixes and len(seq.prefix) < seq.computed // PAGE_SIZE:
            key, own = self._next_key(seq), seq.pages[len(seq.prefix)]
            if self._page_of.setdefault(key, own) == own:
                self._key_of[own] = key
            seq.prefix.append(self.serials[self._page_of[key]])

    def release(self, seq: PageOwner) -> None:
        for page in reversed(seq.pages):  # so that a prefix is evicted from its end
            self._holders[page] -= 1
            if self._holders[page] == 0 and page in self._key_of:
                self._idle[page] = None
            elif self._holders[page] == 0:
                self._blank.append(page)
        seq.pages, seq.prefix, seq.computed = [], [], 0

    def forget_prefixes(self) -> None:
        self._blank += self._idle
        self._idle, self._page_of, self._key_of = {}, {}, {}

    def _evict(self) -> int:
        page = next(iter(self._idle))
        del self._idle[page], self._page_of[self._key_of.pop(page)]
        return page

    def _next_key(self, seq: PageOwner) -> Hashable:
        before = seq.prefix[-1] if seq.prefix else (seq.request.tenant, seq.request.cache_salt)
        start = len(seq.prefix) * PAGE_SIZE
        return before, tuple(seq.tokens[start : start + PAGE_SIZE])
