"""Steps an engine on its own thread. Other threads reach it only between steps."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from serving.engine.engine import Engine
from serving.engine.messages import Event

log = logging.getLogger(__name__)

T = TypeVar("T")


class Runner:
    def __init__(self, engine: Engine, emit: Callable[[list[Event]], None]) -> None:
        self._engine, self._emit = engine, emit
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._last_step = time.monotonic()
        threading.Thread(target=self._run, name="engine", daemon=True).start()

    def between_steps(self, call: Callable[[], T]) -> T:
        result: Future[T] = Future()
        self._calls.put((call, result))
        return result.result()

    def idle_seconds(self) -> float:
        return 0.0 if self._engine.jobs else time.monotonic() - self._last_step

    def _run(self) -> None:
        while True:
            while not (self._engine.jobs and self._calls.empty()):
                call, result = self._calls.get()
                try:
                    result.set_result(call())
                except Exception as error:
                    result.set_exception(error)
            if events := self._step():
                self._emit(events)
            self._last_step = time.monotonic()

    def _step(self) -> list[Event]:
        before = list(self._engine.jobs)
        try:
            return self._engine.step()
        except Exception as error:  # fail the requests in this step, and serve the next ones
            log.exception("A step failed")
            queued = {job.request.id for job in self._engine.scheduler.waiting}
            failed = [id_ for id_ in before if id_ not in queued] or before
            for id_ in failed:
                self._engine.abort(id_)
            return [Event(id_, finish="error", error=repr(error)) for id_ in failed]
