"""The interface of an append-only stream that keeps its newest entries, up to a size in bytes."""

from typing import NamedTuple, Protocol


class StreamEntry(NamedTuple):
    cursor: str
    payload: bytes


class StreamSize(NamedTuple):
    entries: int
    payload_bytes: int


class Stream(Protocol):
    def append(self, payload: bytes) -> None:
        """Add an entry, and drop the oldest ones that no longer fit."""

    def read(self, after: str | None, limit: int) -> list[StreamEntry]:
        """Return entries, oldest first, from after a cursor or from the start."""

    def newest(self, limit: int) -> list[bytes]:
        """Return the last payloads, newest first."""

    def trim(self, cursor: str) -> None:
        """Drop the entries up to and including this one."""

    def purge(self, marker: bytes) -> None:
        """Drop the entries that contain these bytes. Cursors stay valid."""

    def check_writable(self) -> None:
        """Raise what `append` would, if the stream takes no writes."""

    def size(self) -> StreamSize: ...
