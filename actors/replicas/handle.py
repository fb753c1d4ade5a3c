"""A replica's engine as the hub knows it. One that is frozen must hold up nothing else."""

from collections import deque
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError

from serving.engine.replica_delta import ReplicaDelta

MOST_MAIL = 256


class ReplicaHandle:
    def __init__(self, engine: Any, node: str, status: dict[str, Any]) -> None:
        self.engine, self.node, self.dead = engine, node, False
        self.mail: deque[ReplicaDelta] = deque(maxlen=MOST_MAIL)
        self.answers: dict[str, Any] = {"status": status}  # the last of each method
        self.pending: dict[str, Any] = {}

    @property
    def status(self) -> dict[str, Any]:
        return self.answers["status"]

    def ask(self, method: str, *arguments: Any) -> Any:
        """Unless the last such call is still under way."""
        if not self.is_busy(method):
            self.pending[method] = getattr(self.engine, method).remote(*arguments)
        return self.pending[method]

    def is_busy(self, method: str) -> bool:
        """Also takes in an answer that has come."""
        if (call := self.pending.get(method)) is None:
            return False
        if not ray.wait([call], timeout=0)[0]:
            return True
        del self.pending[method]
        try:
            self.answers[method] = ray.get(call)
        except RayError as error:
            self.dead |= isinstance(error, ActorDiedError)
        return False
