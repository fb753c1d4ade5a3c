"""How the trainer reaches the replicas for features, none of which pass through the coordinator."""

import contextlib
import math
import time
from collections.abc import Collection

from ray.exceptions import RayError
from torch import Tensor

from actors import rpc
from actors.engine.actor import EngineActor
from actors.replicas.coordinator import POLL_SECONDS, TRANSFER_SECONDS, ReplicaCoordinator
from actors.rpc import ActorHandle
from actors.trainer.actor import ENGINE_RETRIES, RemoteEngine
from datastore.traces.features import Features
from serving.core.outputs import BackgroundOutput
from serving.core.request import Request

LISTING_SECONDS = 5  # for which `has` trusts the replicas' lists of their features


class ReplicaFeatures:
    """Reads each trace's features from the replica that served it.

    Failing that, it reads those that a single engine has left in the `home`, which also takes all
    other calls.
    """

    def __init__(self, coordinator: ActorHandle[ReplicaCoordinator], home: Features) -> None:
        self._coordinator = coordinator.with_retries(ENGINE_RETRIES)
        self._home = home
        self._holders: dict[str, ActorHandle[EngineActor]] = {}  # by trace id
        self._listed_at = -math.inf

    def has(self, trace_id: str) -> bool:
        if time.monotonic() > self._listed_at + LISTING_SECONDS:
            self._list_holders()
        return trace_id in self._holders or self._home.has(trace_id)

    def get(self, trace_id: str) -> Tensor | None:
        if trace_id not in self._holders:
            self._list_holders()
        if holder := self._holders.get(trace_id):
            try:
                return holder.call(EngineActor.read_features, trace_id).result(TRANSFER_SECONDS)
            except RayError:
                self._list_holders()
        return self._home.get(trace_id)

    def copy_to_home(self, trace_id: str) -> None:
        if not self._home.has(trace_id) and (features := self.get(trace_id)) is not None:
            self._home.put(trace_id, features)

    def put(self, trace_id: str, features: Tensor) -> None:
        self._home.put(trace_id, features)

    def check_writable(self) -> None:
        self._home.check_writable()

    def keep_only(self, trace_ids: Collection[str]) -> None:
        self._home.keep_only(trace_ids)

    def expire(self, before: float) -> None:
        self._home.expire(before)

    def _list_holders(self) -> None:
        """Ask each replica what it has. One that is slow to answer counts as having nothing."""
        engines = self._coordinator.call(ReplicaCoordinator.engines).result()
        calls = [engine.call(EngineActor.list_features) for engine in engines]
        rpc.wait(calls, 2 * POLL_SECONDS)
        holders = {}
        for engine, call in zip(engines, calls, strict=True):
            with contextlib.suppress(RayError):
                holders.update(dict.fromkeys(call.result(0), engine))
        self._holders, self._listed_at = holders, time.monotonic()


class RemoteReplicas(RemoteEngine):
    """The replicas as the trainer calls them. Its own requests go straight to the idlest."""

    def __init__(
        self, coordinator: ActorHandle[ReplicaCoordinator], features: ReplicaFeatures
    ) -> None:
        super().__init__(coordinator)
        self._features = features
        self._coordinator = coordinator.with_retries(ENGINE_RETRIES)
        self._working: ActorHandle[EngineActor] | None = None  # on the requests of the last call

    def keep_features(self, trace_ids: list[str]) -> None:
        for trace_id in trace_ids:
            self._features.copy_to_home(trace_id)

    def run_background(self, requests: list[Request]) -> list[BackgroundOutput | None] | None:
        engine = self._working or self._coordinator.call(ReplicaCoordinator.idlest_engine).result()
        self._working = None
        if engine:
            with contextlib.suppress(RayError):  # the next call finds another
                outputs = engine.call(EngineActor.run_background, requests).result(TRANSFER_SECONDS)
                self._working = engine if outputs is None else None
                return outputs
        time.sleep(POLL_SECONDS)
        return None
