"""Writes traces on a background thread, so that the engine's step never waits for the store."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import TypeVar

from torch import Tensor

from conf.errors import summary
from datastore.records import Acceptance, Trace, TraceStoreStatus
from datastore.traces.store import TraceStore
from datastore.traces.stream import StreamSize

log = logging.getLogger(__name__)

T = TypeVar("T")

QUEUE_BYTES = 256 << 20
SLOW_SECONDS = 3  # one task that takes longer shows as an error in the status
EXPIRY_SECONDS = 3600
BURST_SECONDS = 10
RECHECK_SECONDS = 10  # after a failed write, from which the status checks whether its cause is gone


class TokenBucket:
    """Limits the traces that are stored to a number of tokens a second.

    Any trace passes while the balance is not negative, so a long one is as likely to as a short.
    """

    def __init__(
        self, tokens_per_second: float | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.replicas = 1  # they divide the rate between them
        self._rate = tokens_per_second
        self._clock = clock
        self._balance = 0.0
        self._last_refill = clock()

    def try_acquire(self, tokens: int) -> bool:
        if self._rate is None:
            return True
        rate = self._rate / self.replicas
        now = self._clock()
        self._balance = min(self._balance + rate * (now - self._last_refill), rate * BURST_SECONDS)
        self._last_refill = now
        if self._balance < 0:
            return False
        self._balance -= tokens
        return True


class TraceWriter:
    """Runs everything that touches the store in order, on one thread.

    Of several writers to one store, only one should be made with `expires`, to delete what is old.
    """

    def __init__(
        self, store: TraceStore, max_bytes: int = QUEUE_BYTES, expires: bool = True
    ) -> None:
        self.rate_limit = TokenBucket(store.config.tokens_per_second)
        self.unsampled = 0  # traces beyond the rate limit
        self.dropped = 0  # traces that found the queue full or the store failing
        self.error: str | None = None  # of the last write
        self._store = store
        self._max_bytes = max_bytes
        self._expires = expires
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._counters_lock = threading.Lock()
        self._queued_bytes = 0
        self._busy_since: float | None = None
        self._failed_at = 0.0
        self._size = self._submit(store.traces.size)
        threading.Thread(target=self._run, name="trace-writer", daemon=True).start()

    def offer(self, trace: Trace, acceptance: Acceptance, features: Tensor) -> bool:
        """Queue a trace, and tell whether it was within the rate limit.

        One that was is still dropped if the queue is full.
        """
        if not self.rate_limit.try_acquire(len(trace.tokens)):
            self.unsampled += 1
            return False
        with self._counters_lock:
            if self._queued_bytes + features.nbytes > self._max_bytes:
                self.dropped += 1
                return True
            self._queued_bytes += features.nbytes
        self._submit(partial(self._write, trace, acceptance, features))
        return True

    def erase(self, tenants: list[str]) -> Future[None]:
        """Erase these tenants from the store, after the traces that are queued."""
        return self._submit(partial(self._store.erase, tenants))

    def flush(self, seconds: float) -> bool:
        """Wait up to `seconds` for the queue to empty, and tell whether it did."""
        return bool(wait([self._submit(lambda: None)], seconds).done)

    def status(self, seconds: float) -> TraceStoreStatus:
        """Report the counts, and the store's size if it answers within `seconds`."""
        if self._size.done():
            self._size = self._submit(self._check_store)
        error = None
        busy_since = self._busy_since
        size = None
        try:
            size = self._size.result(seconds)
        except Exception as failure:
            if self._size.done():
                error = summary(failure)
            elif busy_since and busy_since == self._busy_since:
                busy_seconds = time.monotonic() - busy_since
                if busy_seconds > SLOW_SECONDS:
                    error = f"the store has not answered for {busy_seconds:.0f} s"
        return {
            "stored": size.entries if size else None,
            "bytes": size.payload_bytes if size else None,
            "dropped": self.dropped,
            "unsampled": self.unsampled,
            "error": error or self.error,
        }

    def _check_store(self) -> StreamSize:
        """Measure the store, and clear an error that has outlasted its cause."""
        if self.error and time.monotonic() - self._failed_at > RECHECK_SECONDS:
            with suppress(Exception):
                self._store.check_writable()
                self._set_error(None)
        return self._store.traces.size()

    def _set_error(self, error: str | None) -> None:
        if error and not self.error:
            log.warning("Traces are being dropped: %s", error)
        elif self.error and not error:
            log.info("Traces are being stored again")
        self.error = error

    def _submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put(partial(self._execute, work, future))
        return future

    def _run(self) -> None:
        next_expiry = 0.0
        while True:
            if time.monotonic() >= next_expiry:
                next_expiry = time.monotonic() + min(EXPIRY_SECONDS, self._store.config.seconds / 8)
                if self._expires:
                    self._submit(self._store.expire)
            try:
                task = self._tasks.get(timeout=max(next_expiry - time.monotonic(), 0))
            except queue.Empty:
                continue
            task()
            del task  # it holds a trace's features

    def _execute(self, work: Callable[[], T], future: Future[T]) -> None:
        self._busy_since = time.monotonic()
        try:
            future.set_result(work())
        except Exception as failure:
            future.set_exception(failure)
        self._busy_since = None

    def _write(self, trace: Trace, acceptance: Acceptance, features: Tensor) -> None:
        error = None
        try:
            self._store.add(trace, acceptance, features)
        except Exception as failure:  # whatever is wrong with the store, serving goes on
            error = summary(failure)
            self._failed_at = time.monotonic()
        self._set_error(error)
        with self._counters_lock:
            if error is not None:
                self.dropped += 1
            self._queued_bytes -= features.nbytes
