"""Steps an engine on its own thread. Other threads reach it only between steps."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from serving.core.outputs import RequestOutput
from serving.distributed.executor import RanksOutOfSyncError
from serving.engine.engine import Engine

log = logging.getLogger(__name__)

T = TypeVar("T")

PULSE_SECONDS = 1
MOST_FAILURES = 3  # in a row; a device that has faulted fails every step until its process ends


class EngineLoop:
    """`emit` is called at least every PULSE_SECONDS, with no events if need be, unless a step is
    stuck or they keep failing."""

    def __init__(self, engine: Engine, emit: Callable[[list[RequestOutput]], None]) -> None:
        self._engine, self._emit = engine, emit
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._last_step, self._failures = time.monotonic(), 0
        self.thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self.thread.start()

    def between_steps(self, call: Callable[[], T]) -> T:
        result: Future[T] = Future()
        self._calls.put((call, result))
        return result.result()

    def idle_seconds(self) -> float:
        return 0.0 if self._engine.seqs else time.monotonic() - self._last_step

    def _run(self) -> None:
        pulse = 0.0
        while self._failures < MOST_FAILURES:
            events = []
            if self._engine.seqs and self._calls.empty():
                events = self._step()
                self._last_step = time.monotonic()
            else:
                self._answer_call()
            if events or time.monotonic() >= pulse:
                self._emit(events)
                pulse = time.monotonic() + PULSE_SECONDS

    def _answer_call(self) -> None:
        with contextlib.suppress(queue.Empty):
            call, result = self._calls.get(timeout=PULSE_SECONDS)
            try:
                result.set_result(call())
            except Exception as error:
                result.set_exception(error)

    def _step(self) -> list[RequestOutput]:
        before = list(self._engine.seqs)
        try:
            events, self._failures = self._engine.step(), 0
            return events
        except RanksOutOfSyncError as error:
            log.warning("The ranks are out of step: %s", error)
            self._failures = MOST_FAILURES
            return []
        except Exception as error:  # fail the requests in this step, and serve the next ones
            self._failures += 1
            log.exception("A step failed")
            queued = {seq.request.id for seq in self._engine.scheduler.waiting}
            failed = [id_ for id_ in before if id_ not in queued] or before
            for id_ in failed:
                self._engine.abort(id_)
            return [RequestOutput(id_, finish="error", error=repr(error)) for id_ in failed]
