"""Traces, their acceptance statistics and their features, as one store."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from conf.schema import StoreConfig
from datastore.records import Acceptance, Trace, decode, encode
from datastore.traces.features import FeatureStore
from datastore.traces.redis_stream import RedisStream, compact
from datastore.traces.sqlite_stream import SqliteStream
from datastore.traces.stream import Stream

STATS_SHARE = 0.2  # of store.trace_mb
PAGE = 256


@dataclass(frozen=True)
class StoreAddress:
    home: Path
    redis_url: str | None  # None: the embedded store
    fingerprint: str  # keeps models apart in a shared Redis
    config: StoreConfig
    private: bool = False  # the Redis is ours, and so are its files
    scope: str = ""  # keeps a benchmark's streams and drafters apart from a server's
    features: FeatureStore | None = None  # stands in for home's, on another node


class TraceStore:
    def __init__(self, address: StoreAddress) -> None:
        def stream(kind: str, share: float) -> Stream:
            name, size = (
                f"{address.scope}{address.fingerprint}:{kind}",
                int(address.config.trace_mb * 1e6 * share),
            )
            if address.redis_url:
                return RedisStream(address.redis_url, name, size)
            return SqliteStream(address.home / "traces.db", name, size)

        self._address, self.retention = address, address.config.seconds
        self.traces, self.stats = stream("traces", 1 - STATS_SHARE), stream("stats", STATS_SHARE)
        self.tokens_per_second = address.config.tokens_per_second
        self.features = address.features or FeatureStore(
            address.home / "features", int(address.config.feature_mb * 1e6)
        )

    def add(self, trace: Trace, acceptance: Acceptance, features: Tensor) -> None:
        self.features.put(trace.id, features)  # first, so that no reader finds a trace without them
        about = {"trace": trace.id, "tenant": trace.tenant, "finished": trace.finished}
        self.stats.append(encode(acceptance, **about))
        self.traces.append(encode(trace))

    def read(self, after: str | None, limit: int = PAGE) -> list[tuple[str, Trace]]:
        return [(at, Trace(**decode(payload))) for at, payload in self.traces.read(after, limit)]

    def newest(self, limit: int) -> list[Trace]:
        return [Trace(**decode(payload)) for payload in self.traces.newest(limit)]

    def expire(self) -> None:
        before = time.time() - self.retention
        self.features.expire(before)
        for stream in (self.traces, self.stats):
            while entries := stream.read(None, PAGE):
                old = [at for at, payload in entries if decode(payload).get("finished", 0) < before]
                if not old:
                    break
                stream.trim(old[-1])
        self._compact()  # in any case, for those that the bound on bytes has dropped

    def erase(self, tenants: list[str]) -> None:
        for tenant in tenants:
            for stream in (self.traces, self.stats):
                stream.purge(f'"tenant":{json.dumps(tenant)}'.encode())
        # Features whose trace has gone, or never arrived, may be anyone's.
        self.features.keep_only({trace.id for trace in self._all()})
        self._compact()

    def _all(self) -> Iterator[Trace]:
        cursor = None
        while entries := self.read(cursor):
            cursor = entries[-1][0]
            yield from (trace for _, trace in entries)

    def _compact(self) -> None:
        if self._address.redis_url and self._address.private:
            compact(self._address.redis_url)
