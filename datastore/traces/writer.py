"""Keeps the trace store out of the engine's step: all that touches it runs on one thread here."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from torch import Tensor

from conf.errors import summary
from datastore.records import Acceptance, Trace
from datastore.traces.store import TraceStore
from datastore.traces.token_bucket import TokenBucket

log = logging.getLogger(__name__)

QUEUE_BYTES = 256 << 20
SLOW_SECONDS = 3  # one piece of work that takes longer shows as a fault
EXPIRY_SECONDS = 3600


class TraceWriter:
    def __init__(
        self, store: TraceStore, max_bytes: int = QUEUE_BYTES, expires: bool = True
    ) -> None:
        """Of the writers to one store, one `expires` what is old."""
        self._store, self._max_bytes = store, max_bytes
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._counting = threading.Lock()
        self._queued_bytes = 0
        self._busy_since: float | None = None
        self.dropped = self.unsampled = 0
        self.rate_limit, self._expires = TokenBucket(store.tokens_per_second), expires
        self.error: str | None = None  # of the last write
        self._size = self._submit(store.traces.size)
        threading.Thread(target=self._run, name="trace-writer", daemon=True).start()

    def offer(self, trace: Trace, acceptance: Acceptance, features: Tensor) -> bool:
        """False if it is beyond the ration. It is also dropped if too much is waiting."""
        if not self.rate_limit.allows(len(trace.tokens)):
            self.unsampled += 1
            return False
        with self._counting:
            if self._queued_bytes + features.nbytes > self._max_bytes:
                self.dropped += 1
                return True
            self._queued_bytes += features.nbytes
        self._submit(partial(self._add, trace, acceptance, features))
        return True

    def erase(self, tenants: list[str]) -> "Future[None]":
        """After the traces that are waiting."""
        return self._submit(partial(self._store.erase, tenants))

    def flush(self, seconds: float) -> bool:
        return bool(wait([self._submit(int)], seconds).done)

    def status(self, seconds: float) -> dict[str, Any]:
        if self._size.done():
            self._size = self._submit(self._store.traces.size)
        error, since = self.error, self._busy_since
        stored = size = None
        try:
            stored, size = self._size.result(seconds)
        except Exception as failure:
            if self._size.done():
                error = summary(failure)
            elif since and since == self._busy_since and time.monotonic() - since > SLOW_SECONDS:
                error = f"the store has not answered for {time.monotonic() - since:.0f} s"
        counts = {"dropped": self.dropped, "unsampled": self.unsampled}
        return {"stored": stored, "bytes": size, **counts, "error": error}

    def _submit(self, work: Callable[[], Any]) -> "Future[Any]":
        result: Future[Any] = Future()
        self._queue.put((work, result))
        return result

    def _run(self) -> None:
        due = 0.0
        while True:
            if time.monotonic() >= due:
                due = time.monotonic() + min(EXPIRY_SECONDS, self._store.retention / 8)
                if self._expires:
                    self._submit(self._store.expire)
            with contextlib.suppress(queue.Empty):
                self._do(*self._queue.get(timeout=max(due - time.monotonic(), 0)))

    def _do(self, work: Callable[[], Any], result: "Future[Any]") -> None:
        self._busy_since = time.monotonic()
        try:
            result.set_result(work())
        except Exception as failure:
            result.set_exception(failure)
        self._busy_since = None

    def _add(self, trace: Trace, acceptance: Acceptance, features: Tensor) -> None:
        try:
            self._store.add(trace, acceptance, features)
            error = None
        except Exception as failure:  # whatever is wrong with the store, serving goes on
            error = summary(failure)
            if not self.error:
                log.warning("Traces are being dropped: %s", error)
        with self._counting:
            self.error = error
            self.dropped += error is not None
            self._queued_bytes -= features.nbytes
