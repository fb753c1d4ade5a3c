"""A `Stream` in a SQLite file, for one machine without Redis."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from datastore.traces.stream import Stream, StreamEntry, StreamSize

# `upto` counts the bytes ever appended to a stream, up to and including an entry. It is the entry's
# cursor, and measures how far behind it is. `heads` has each stream's newest value. The count
# starts from the time in microseconds, so that a reader's cursor outlasts a deleted file.
ENTRIES = """CREATE TABLE IF NOT EXISTS entries (
    stream TEXT NOT NULL, upto INTEGER NOT NULL, payload BLOB NOT NULL, PRIMARY KEY (stream, upto)
)"""
HEADS = "CREATE TABLE IF NOT EXISTS heads (stream TEXT PRIMARY KEY, upto INTEGER NOT NULL)"


class SqliteStream(Stream):
    def __init__(self, path: Path, name: str, max_bytes: int) -> None:
        self._path = path
        self._name = name
        self._max_bytes = max_bytes

    def append(self, payload: bytes) -> None:
        with self._transaction() as db:
            first = (self._name, time.time_ns() // 1000)
            db.execute("INSERT OR IGNORE INTO heads VALUES (?, ?)", first)
            advance = "UPDATE heads SET upto = upto + ? WHERE stream = ?"
            db.execute(advance, (len(payload), self._name))
            head = db.execute("SELECT upto FROM heads WHERE stream = ?", (self._name,))
            (upto,) = head.fetchone()
            db.execute("INSERT INTO entries VALUES (?, ?, ?)", (self._name, upto, payload))
            # Drop the entries that start before the edge. The subquery spares a scan of the rest.
            db.execute(
                "DELETE FROM entries WHERE stream = :name"
                " AND upto - length(payload) < :edge AND upto <= ("
                "  SELECT min(upto) FROM entries WHERE stream = :name AND upto >= :edge)",
                {"name": self._name, "edge": upto - self._max_bytes},
            )

    def read(self, after: str | None, limit: int) -> list[StreamEntry]:
        with self._transaction() as db:
            rows = db.execute(
                "SELECT upto, payload FROM entries WHERE stream = ? AND upto > ?"
                " ORDER BY upto LIMIT ?",
                (self._name, int(after or 0), limit),
            )
            return [StreamEntry(str(upto), payload) for upto, payload in rows]

    def newest(self, limit: int) -> list[bytes]:
        with self._transaction() as db:
            query = "SELECT payload FROM entries WHERE stream = ? ORDER BY upto DESC LIMIT ?"
            return [payload for (payload,) in db.execute(query, (self._name, limit))]

    def trim(self, cursor: str) -> None:
        with self._transaction() as db:
            query = "DELETE FROM entries WHERE stream = ? AND upto <= ?"
            db.execute(query, (self._name, int(cursor)))

    def purge(self, marker: bytes) -> None:
        with self._transaction() as db:
            query = "DELETE FROM entries WHERE stream = ? AND instr(payload, ?)"
            db.execute(query, (self._name, marker))

    def check_writable(self) -> None:
        with self._transaction() as db:
            db.execute("UPDATE heads SET upto = upto WHERE stream = ?", (self._name,))

    def size(self) -> StreamSize:
        with self._transaction() as db:
            query = "SELECT count(*), total(length(payload)) FROM entries WHERE stream = ?"
            entries, held = db.execute(query, (self._name,)).fetchone()
        return StreamSize(entries, int(held))

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """Open a connection for one transaction, so that any thread or process may call."""
        with closing(sqlite3.connect(self._path, timeout=10)) as db, db:
            db.executescript(f"PRAGMA secure_delete = ON; {ENTRIES}; {HEADS}")
            yield db
