"""Allocates recurrent states along with pages, and keeps some of them for the prefix cache."""

from collections import OrderedDict
from collections.abc import Hashable

from serving.core.batch import PAGE_SIZE
from serving.kv_cache.block_manager import BlockManager, PageOwner


class RecurrentBlockManager(BlockManager):
    """Gives each sequence a slot for its state. The other slots hold *snapshots*.

    A snapshot is the state at the end of a cached page, and a prefix can be reused only as far as
    one. They are taken of verified tokens alone, at three places: where a prompt leaves the cached
    pages (Marconi), at the prompt's last full page, and at the reply's latest.
    """

    def __init__(self, pages: int, share_prefixes: bool, slots: int) -> None:
        super().__init__(pages, share_prefixes)
        self._free_slots = list(reversed(range(slots)))
        self._slot_of: dict[PageOwner, int] = {}
        self._snapshots: OrderedDict[Hashable, int] = OrderedDict()  # by their page's serial
        self._stops: dict[PageOwner, list[int]] = {}  # where prefill is to pause for a snapshot
        self._latest: dict[PageOwner, Hashable] = {}  # the snapshot in its reply
        self._copies: list[tuple[int, int]] = []

    @property
    def has_place(self) -> bool:
        return bool(self._free_slots or self._snapshots)

    def state_of(self, seq: PageOwner) -> int:
        return self._slot_of[seq]

    def reserve(self, seq: PageOwner, slots: int) -> bool:
        if not (seq in self._slot_of or self.has_place) or not super().reserve(seq, slots):
            return False
        if seq not in self._slot_of:
            self._slot_of[seq] = self._take_slot()
        return True

    def chunk(self, seq: PageOwner, most: int) -> int:
        stops = [stop - seq.computed for stop in self._stops.get(seq, ()) if stop > seq.computed]
        return min([super().chunk(seq, most), *stops])

    def snapshot(self, seq: PageOwner, length: int, in_reply: bool) -> None:
        """Keep the sequence's state after this many tokens, if that is one of the three places."""
        if not self.shares_prefixes or not (in_reply or length in self._stops.get(seq, ())):
            return
        serial = seq.prefix[length // PAGE_SIZE - 1]
        if serial in self._snapshots:
            return
        if in_reply:
            if self._latest.get(seq) in self._snapshots:
                self._free_slots.append(self._snapshots.pop(self._latest[seq]))
            self._latest[seq] = serial
        if self.has_place:
            self._snapshots[serial] = self._take_slot()
            self._copies.append((self._slot_of[seq], self._snapshots[serial]))

    def take_copies(self) -> list[tuple[int, int]]:
        """Return the (from, to) slots that must be copied, in order, before any state advances."""
        copies, self._copies = self._copies, []
        return copies

    def release(self, seq: PageOwner) -> None:
        super().release(seq)
        self._stops.pop(seq, None)
        self._latest.pop(seq, None)
        if (slot := self._slot_of.pop(seq, None)) is not None:
            self._free_slots.append(slot)
            self._copies = [pair for pair in self._copies if pair[1] != slot]

    def forget_prefixes(self) -> None:
        super().forget_prefixes()
        self._free_slots += self._snapshots.values()
        self._snapshots.clear()

    def _resumable(self, seq: PageOwner, pages: list[int]) -> list[int]:
        if self.shares_prefixes:
            last_full_page = (len(seq.tokens) - 1) // PAGE_SIZE
            self._stops[seq] = [len(pages) * PAGE_SIZE, last_full_page * PAGE_SIZE]
        while pages and self.serials[pages[-1]] not in self._snapshots:
            pages.pop()
        if pages:
            serial = self.serials[pages[-1]]
            self._snapshots.move_to_end(serial)
            source = self._snapshots[serial]
            self._slot_of[seq] = self._take_slot()  # which may be the snapshot's own
            self._copies.append((source, self._slot_of[seq]))
        return pages

    def _take_slot(self) -> int:
        return (
            self._free_slots.pop() if self._free_slots else self._snapshots.popitem(last=False)[1]
        )
