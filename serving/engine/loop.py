"""Steps an engine on its own thread. Other threads reach it only between steps."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from serving.core.outputs import RequestOutput
from serving.distributed.executor import RanksOutOfSyncError
from serving.engine.engine import Engine

log = logging.getLogger(__name__)

T = TypeVar("T")

HEARTBEAT_SECONDS = 1
MAX_FAILURES = 3  # in a row; a device that has faulted fails every step until its process ends


class EngineLoop:
    """Passes each step's outputs to `emit`. The thread ends if the steps keep failing.

    `emit` is also the heartbeat: unless a step is stuck, it is called about every
    HEARTBEAT_SECONDS, with no outputs if need be.
    """

    def __init__(self, engine: Engine, emit: Callable[[list[RequestOutput]], None]) -> None:
        self._engine = engine
        self._emit = emit
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._last_step_at = time.monotonic()
        self._failures = 0
        self.thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self.thread.start()

    def between_steps(self, function: Callable[[], T]) -> T:
        """Run a function on the engine's thread before the next step, and return its result."""
        return self.submit(function).result()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        """Queue a function as `between_steps` does, without waiting for it."""
        result: Future[T] = Future()

        def call() -> None:
            try:
                result.set_result(function())
            except Exception as error:
                result.set_exception(error)

        self._calls.put(call)
        return result

    def idle_seconds(self) -> float:
        """Return the time since the last step for a client, which is 0 while there are any."""
        return 0.0 if self._engine.has_clients else time.monotonic() - self._last_step_at

    def _run(self) -> None:
        next_heartbeat = 0.0
        while self._failures < MAX_FAILURES:
            outputs = []
            if self._engine.seqs and self._calls.empty():
                for_clients = self._engine.has_clients
                outputs = self._step()
                if for_clients:
                    self._last_step_at = time.monotonic()
            else:
                self._run_next_call()
            if outputs or time.monotonic() >= next_heartbeat:
                self._emit(outputs)
                next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS

    def _run_next_call(self) -> None:
        try:
            call = self._calls.get(timeout=HEARTBEAT_SECONDS)
        except queue.Empty:
            return
        call()

    def _step(self) -> list[RequestOutput]:
        request_ids = list(self._engine.seqs)
        try:
            outputs = self._engine.step()
        except RanksOutOfSyncError as error:
            log.warning("The ranks are out of step: %s", error)
            self._failures = MAX_FAILURES
            return []
        except Exception as error:
            log.exception("A step failed")
            self._failures += 1
            return self._fail_step(request_ids, error)
        self._failures = 0
        return outputs

    def _fail_step(self, request_ids: list[str], error: Exception) -> list[RequestOutput]:
        """Fail the requests that were in the step, or all of them if none had left the queue."""
        waiting = {seq.request.id for seq in self._engine.scheduler.waiting}
        failed = [id_ for id_ in request_ids if id_ not in waiting] or request_ids
        seqs = self._engine.seqs
        clients = [id_ for id_ in failed if id_ not in seqs or not seqs[id_].request.background]
        for id_ in failed:
            self._engine.abort(id_)
        return [RequestOutput(id_, finish="error", error=repr(error)) for id_ in clients]
