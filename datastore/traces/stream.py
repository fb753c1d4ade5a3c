"""An append-only stream that keeps its newest entries within a number of bytes."""

from typing import Protocol


class Stream(Protocol):
    def append(self, payload: bytes) -> None: ...

    def read(self, after: str | None, limit: int) -> list[tuple[str, bytes]]:
        """(cursor, payload) pairs, oldest first, from after a cursor or from the start."""

    def newest(self, limit: int) -> list[bytes]:
        """The newest first."""

    def trim(self, cursor: str) -> None:
        """Drops the entries up to and including this one."""

    def purge(self, mark: bytes) -> None:
        """Drops the entries that hold these bytes. Cursors stay valid."""

    def size(self) -> tuple[int, int]:
        """Entries held, and the bytes of their payloads."""
