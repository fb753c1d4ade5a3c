"""The coordinator's handle to one replica's engine."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from ray.exceptions import ActorDiedError, RayError

from actors.engine.actor import EngineActor
from actors.rpc import ActorHandle, RemoteCall
from serving.core.status import EngineStatus, ReplicaStatus
from serving.engine.replicas.delta import ReplicaDelta

P = ParamSpec("P")
T = TypeVar("T")
Default = TypeVar("Default")
Method = Callable[Concatenate[EngineActor, ...], T]

MAX_UNSENT_DELTAS = 256


class _PendingCall(NamedTuple):
    call: RemoteCall[Any]
    started_at: float


class ReplicaHandle:
    """Calls an engine without ever blocking, so that a frozen replica holds up nothing else.

    Each method has at most one call pending, and its last result is kept. Not thread-safe.
    """

    def __init__(
        self, name: str, engine: ActorHandle[EngineActor], node: str, status: EngineStatus
    ) -> None:
        self.engine = engine
        self.node = node
        self.dead = False
        self.unsent_deltas: deque[ReplicaDelta] = deque(maxlen=MAX_UNSENT_DELTAS)
        self._name = name
        self._first_status = status
        self._pending: dict[Method[Any], _PendingCall] = {}
        self._results: dict[Method[Any], Any] = {}

    @property
    def status(self) -> EngineStatus:
        return self.last_result(EngineActor.status, self._first_status)

    def summary(self) -> ReplicaStatus:
        status = self.status
        return {
            "name": self._name,
            "node": self.node,
            "drafter": status["drafter"]["version"],
            "index_tokens": status["index"]["tokens"],
            "running": status["engine"]["running"],
            "waiting": status["engine"]["waiting"],
            "generated_tokens": status["engine"]["generated_tokens"],
        }

    def call(
        self, method: Callable[Concatenate[EngineActor, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> RemoteCall[T]:
        """Start the call unless one to this method is pending, and return whichever is."""
        if not self.is_pending(method):
            call = self.engine.call(method, *args, **kwargs)
            self._pending[method] = _PendingCall(call, time.monotonic())
        return self._pending[method].call

    def is_pending(self, method: Method[object]) -> bool:
        """Return whether a call to the method is under way. If one has ended, keep its result."""
        self._collect(method)
        return method in self._pending

    def pending_seconds(self, method: Method[object]) -> float:
        """Return the age of the call that `call` last returned."""
        return time.monotonic() - self._pending[method].started_at

    def pending_calls(self) -> list[RemoteCall[object]]:
        return [pending.call for pending in self._pending.values()]

    def last_result(self, method: Method[T], default: Default) -> T | Default:
        """Return the result of the last call that `is_pending` has seen succeed."""
        return self._results.get(method, default)

    def discard_result(self, method: Method[object]) -> None:
        """Forget the method's last result, including one that has only just arrived."""
        self._collect(method)
        self._results.pop(method, None)

    def _collect(self, method: Method[object]) -> None:
        pending = self._pending.get(method)
        if pending is None or not pending.call.done():
            return
        del self._pending[method]
        try:
            self._results[method] = pending.call.result()
        except ActorDiedError:
            self.dead = True
        except RayError:
            pass  # the last result stands
