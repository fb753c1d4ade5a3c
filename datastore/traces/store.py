"""The trace store: finished requests' traces, their acceptance statistics and their features."""

import json
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from conf.schema import StoreConfig
from datastore import damaged
from datastore.records import Acceptance, Trace, decode, encode
from datastore.traces.features import Features, FeatureStore
from datastore.traces.redis_stream import RedisStream, compact
from datastore.traces.sqlite_stream import SqliteStream
from datastore.traces.stream import Stream

log = logging.getLogger(__name__)

SQLITE_FILE = "traces.db"
STATS_SHARE = 0.2  # of store.trace_mb
READ_LIMIT = 256  # entries in one read


@dataclass(frozen=True)
class StoreAddress:
    """All that a process needs to open the store."""

    home: Path
    redis_url: str | None  # None for the embedded SQLite store
    fingerprint: str  # keeps models apart in a shared Redis
    config: StoreConfig
    private: bool = False  # the Redis is ours, and so are its files
    scope: str = ""  # keeps a benchmark's streams and drafters apart from a server's
    features: Features | None = None  # with replicas, in place of home's
    features_kind: str = ""  # as `ModelSpec.features_suffix`

    @property
    def feature_bytes(self) -> int:
        return int(self.config.feature_mb * 1e6)

    def open_features(self) -> Features:
        return self.features or FeatureStore(
            self.home / "features", self.feature_bytes, self.features_kind
        )


class TraceEntry(NamedTuple):
    cursor: str
    trace: Trace


class StatsEntry(NamedTuple):
    cursor: str
    finished: float  # as in the request's trace
    acceptance: Acceptance


class TraceStore:
    """Two streams, `traces` and `stats`, and the files of features. Each is bounded in bytes."""

    def __init__(self, address: StoreAddress) -> None:
        self._address = address
        self.config = address.config
        self.traces = _open_stream(address, "traces", 1 - STATS_SHARE)
        self.stats = _open_stream(address, "stats", STATS_SHARE)
        self.features = address.open_features()

    def add(self, trace: Trace, acceptance: Acceptance, features: Tensor) -> None:
        self.features.put(trace.id, features)  # first, so that no reader finds a trace without them
        stats = encode(acceptance, trace=trace.id, tenant=trace.tenant, finished=trace.finished)
        self.stats.append(stats)
        self.traces.append(encode(trace))

    def read(self, after: str | None, limit: int = READ_LIMIT) -> list[TraceEntry]:
        """Return traces, oldest first, from after a cursor or from the start."""
        entries = _read_sound(self.traces, after, limit)
        return [TraceEntry(cursor, Trace(**fields)) for cursor, fields in entries]

    def read_stats(self, after: str | None, limit: int = READ_LIMIT) -> list[StatsEntry]:
        """Return acceptance statistics, as `read` does traces. The two have separate cursors."""
        entries = []
        for cursor, fields in _read_sound(self.stats, after, limit):
            del fields["trace"], fields["tenant"]
            finished = fields.pop("finished", 0.0)
            entries.append(StatsEntry(cursor, finished, Acceptance(**fields)))
        return entries

    def newest(self, limit: int) -> list[Trace]:
        """Return the last traces, newest first."""
        return [Trace(**fields) for fields in map(_fields, self.traces.newest(limit)) if fields]

    def check_writable(self) -> None:
        """Raise what `add` would, if the disk is full or the streams take no writes."""
        self.features.check_writable()
        self.traces.check_writable()

    def expire(self) -> None:
        """Delete everything that is older than store.days."""
        before = time.time() - self.config.seconds
        self.features.expire(before)
        damaged.expire(self._address.home, before)
        for stream in (self.traces, self.stats):
            _trim_older(stream, before)
        self._compact()  # in any case, for the entries that the bound on bytes has dropped

    def erase(self, tenants: list[str]) -> None:
        """Delete these tenants' traces, statistics and features."""
        for tenant in tenants:
            for stream in (self.traces, self.stats):
                stream.purge(f'"tenant":{json.dumps(tenant)}'.encode())
        # Features whose trace has gone, or never arrived, may be anyone's.
        self.features.keep_only({trace.id for trace in self.all_traces()})
        self._compact()

    def all_traces(self) -> Iterator[Trace]:
        cursor = None
        while entries := self.read(cursor):
            cursor = entries[-1].cursor
            yield from (entry.trace for entry in entries)

    def _compact(self) -> None:
        """Remove deleted entries from the Redis server's files, if those are ours."""
        if self._address.redis_url and self._address.private:
            compact(self._address.redis_url)


def _open_stream(address: StoreAddress, kind: str, share: float) -> Stream:
    name = f"{address.scope}{address.fingerprint}:{kind}"
    max_bytes = int(address.config.trace_mb * 1e6 * share)
    if address.redis_url:
        return RedisStream(address.redis_url, name, max_bytes)
    return SqliteStream(address.home / SQLITE_FILE, name, max_bytes)


def _fields(payload: bytes) -> dict[str, Any]:
    """Decode an entry. A damaged one has no fields."""
    try:
        return decode(payload)
    except ValueError:
        return {}


def _read_sound(stream: Stream, after: str | None, limit: int) -> list[tuple[str, dict[str, Any]]]:
    """Return the cursors and fields of the next entries that are not damaged."""
    while entries := stream.read(after, limit):
        decoded = [(cursor, _fields(payload)) for cursor, payload in entries]
        if sound := [(cursor, fields) for cursor, fields in decoded if fields]:
            if len(sound) < len(entries):
                log.warning("%d damaged traces are skipped", len(entries) - len(sound))
            return sound
        after = entries[-1].cursor
    return []


def _trim_older(stream: Stream, before: float) -> None:
    while entries := stream.read(None, READ_LIMIT):
        old = [entry for entry in entries if _fields(entry.payload).get("finished", 0) < before]
        if not old:
            return
        stream.trim(old[-1].cursor)
