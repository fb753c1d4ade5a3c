"""Plugs prefix-aware routing into Ray Serve."""

import asyncio
from collections import Counter
from typing import Any, NamedTuple

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from serving.core.request import Request
from serving.engine.replicas.prefix_routing import PrefixAwareRouter


class _Assignment(NamedTuple):
    replica_id: ReplicaID
    num_requests: int


class ServeRouter(RequestRouter):  # type: ignore[misc]  # Ray is untyped here
    """Counts each replica's load itself: it runs in the command's process, so sees every call."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._prefix_router: PrefixAwareRouter[ReplicaID] = PrefixAwareRouter()
        self._assignments: dict[str, _Assignment] = {}  # of the calls under way, by their ids

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """Rank the replicas for a call to `Replica.generate`, the best first."""
        if not (pending_request and candidate_replicas):
            return [candidate_replicas]
        replicas = {replica.replica_id: replica for replica in candidate_replicas}
        requests: list[Request] = pending_request.args[0]
        call_id = pending_request.metadata.internal_request_id
        self._assignments.pop(call_id, None)  # Serve may ask more than once
        loads: Counter[ReplicaID] = Counter()
        for assignment in self._assignments.values():
            loads[assignment.replica_id] += assignment.num_requests
        ranking = self._prefix_router.rank(requests[0], {id_: loads[id_] for id_ in replicas})
        # Counted at once, or a burst would all be ranked before any of it had been sent.
        self._assignments[call_id] = _Assignment(ranking[0], len(requests))

        def forget_if_cancelled(future: asyncio.Future[Any]) -> None:
            if future.cancelled():
                self._assignments.pop(call_id, None)

        pending_request.future.add_done_callback(forget_if_cancelled)
        return [[replicas[replica_id]] for replica_id in ranking]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: object
    ) -> None:
        requests: list[Request] = pending_request.args[0]
        call_id = pending_request.metadata.internal_request_id
        if call_id in self._assignments:
            self._assignments[call_id] = _Assignment(replica_id, len(requests))
        self._prefix_router.record(requests[0], replica_id)

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._assignments.pop(internal_request_id, None)

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        alive = {replica.replica_id for replica in replicas}
        self._prefix_router.keep_only(alive)
        self._assignments = {
            call_id: assignment
            for call_id, assignment in self._assignments.items()
            if assignment.replica_id in alive
        }
