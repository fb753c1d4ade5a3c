"""Traces, their acceptance statistics and their features, as one store."""

import logging
import queue
import threading
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from conf.schema import StoreConfig
from datastore.features import FeatureStore
from datastore.records import Acceptance, Trace, decode, encode
from datastore.redis_stream import RedisStream
from datastore.sqlite_stream import SqliteStream
from datastore.stream import Stream

log = logging.getLogger(__name__)

STATS_SHARE = 0.2  # of store.trace_mb
QUEUE_BYTES = 256 << 20


@dataclass(frozen=True)
class StoreAddress:
    home: Path
    redis_url: str | None  # None: the embedded store
    fingerprint: str  # keeps models apart in a shared Redis
    config: StoreConfig


class TraceStore:
    def __init__(self, address: StoreAddress) -> None:
        def stream(kind: str, share: float) -> Stream:
            name, size = f"{address.fingerprint}:{kind}", int(address.config.trace_mb * 1e6 * share)
            if address.redis_url:
                return RedisStream(address.redis_url, name, size)
            return SqliteStream(address.home / "traces.db", name, size)

        self.traces, self.stats = stream("traces", 1 - STATS_SHARE), stream("stats", STATS_SHARE)
        self.features = FeatureStore(
            address.home / "features", int(address.config.feature_mb * 1e6)
        )

    def add(self, trace: Trace, acceptance: Acceptance, features: Tensor) -> None:
        self.features.put(trace.id, features)  # first, so that no reader finds a trace without them
        self.stats.append(encode(acceptance, trace=trace.id, tenant=trace.tenant))
        self.traces.append(encode(trace))

    def read(self, after: str | None, limit: int = 256) -> list[tuple[str, Trace]]:
        return [(at, Trace(**decode(payload))) for at, payload in self.traces.read(after, limit)]

    def newest(self, limit: int) -> list[Trace]:
        return [Trace(**decode(payload)) for payload in self.traces.newest(limit)]


class TraceWriter:
    """Keeps the store out of the engine's step, behind a queue that drops when it is full."""

    def __init__(self, store: TraceStore, max_bytes: int = QUEUE_BYTES) -> None:
        self._store, self._max_bytes = store, max_bytes
        self._queue: queue.SimpleQueue[tuple[Trace, Acceptance, Tensor]] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._queued_bytes = 0
        self.dropped = 0
        self.error: str | None = None
        threading.Thread(target=self._run, name="trace-writer", daemon=True).start()

    def offer(self, trace: Trace, acceptance: Acceptance, features: Tensor) -> None:
        with self._changed:
            if self._queued_bytes + features.nbytes > self._max_bytes:
                self.dropped += 1
                return
            self._queued_bytes += features.nbytes
        self._queue.put((trace, acceptance, features))

    def flush(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._queued_bytes, seconds)

    def _run(self) -> None:
        while True:
            item = self._queue.get()
            try:
                self._store.add(*item)
                error = None
            except Exception as failure:  # whatever is wrong with the store, serving goes on
                error = f"{type(failure).__name__}: {failure}"
                if error != self.error:
                    log.warning("Traces are being dropped: %s", error)
            with self._changed:
                self.error = error
                self.dropped += error is not None
                self._queued_bytes -= item[2].nbytes
                self._changed.notify_all()
