"""Our routes, as Ray Serve's router. It runs in the command's process, so it sees every call."""

from collections import Counter
from typing import Any

from ray.serve.request_router import RequestRouter

from serving.engine.prefix_routing import PrefixAwareRouter


class Router(RequestRouter):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._routes: PrefixAwareRouter[Any] = PrefixAwareRouter()
        self._open: dict[str, tuple[Any, int]] = {}  # each call's replica, and its requests

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        replicas = {replica.replica_id: replica for replica in candidate_replicas}
        if not (pending_request and replicas):
            return [candidate_replicas]
        requests, call = pending_request.args[0], pending_request.metadata.internal_request_id
        self._open.pop(call, None)
        loads = Counter[Any]()
        for replica, count in self._open.values():
            loads[replica] += count
        best = self._routes.rank(requests[0], {each: loads[each] for each in replicas})
        # Counted at once, or a burst would all be ranked before any of it had been sent.
        self._open[call] = best[0], len(requests)
        pending_request.future.add_done_callback(
            lambda future: future.cancelled() and self._open.pop(call, None)
        )
        return [[replicas[each]] for each in best]

    def on_request_routed(self, pending_request: Any, replica_id: Any, result: Any) -> None:
        requests, call = pending_request.args[0], pending_request.metadata.internal_request_id
        if call in self._open:
            self._open[call] = replica_id, len(requests)
        self._routes.note(requests[0], replica_id)

    def on_request_completed(self, replica_id: Any, internal_request_id: str) -> None:
        self._open.pop(internal_request_id, None)

    def update_replicas(self, replicas: list[Any]) -> None:
        super().update_replicas(replicas)
        alive = {replica.replica_id for replica in replicas}
        self._routes.keep_only(alive)
        self._open = {call: held for call, held in self._open.items() if held[0] in alive}
