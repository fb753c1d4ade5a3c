"""Makes the replicas look like one engine to the trainer and the command."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Concatenate, ParamSpec

import ray
from ray.exceptions import RayError

from actors import rpc
from actors.engine.actor import ERASE_SECONDS, FLUSH_SECONDS, EngineActor
from actors.engine.state_saver import EngineState, StateSaver
from actors.replicas.file_server import FileServer
from actors.replicas.handle import ReplicaHandle
from actors.rpc import ActorHandle, RemoteCall
from conf import logs
from conf.errors import summary
from conf.schema import PlacementConfig
from datastore.home import Home
from datastore.traces.store import StoreAddress, TraceStore
from datastore.traces.writer import TraceWriter
from serving.core.status import EngineReport, ReplicaSetStatus, StorageStatus
from serving.engine.replicas.totals import ReplicaTotals
from serving.models.draft.drafter import DrafterWeights
from training.release.rollout import Rollout
from training.state_store import TrainerStateStore

log = logging.getLogger(__name__)

P = ParamSpec("P")

SYNC_SECONDS = 2  # between two rounds of rolling out drafters and exchanging deltas
POLL_SECONDS = 0.7  # after which a replica's last answer stands
TRANSFER_SECONDS = 20  # for a drafter to reach a replica, or a replica's state to arrive
LONG_POLL_SECONDS = 10
REGISTER_SECONDS = 10  # for the running replicas to find a new coordinator
UNKNOWN_VERSION = -1


class ReplicaCoordinator(FileServer):
    """Rolls drafters out to the replicas, passes on what each has learned, and sums their figures.

    It follows `EngineControl`, and runs on the node that has home. No request goes through it, so
    the replicas serve on while it restarts.
    """

    def __init__(
        self,
        home: Home,
        store_address: StoreAddress,
        state_store: TrainerStateStore,
        config: PlacementConfig,
    ) -> None:
        logs.configure_actor()
        store = TraceStore(store_address)
        super().__init__(store.features, state_store)
        self._home = home
        self._node = ray.util.get_node_ip_address()
        self._trainer_shares = config.trainer == "shared"
        self._min_replicas = config.replicas or 1
        self._max_replicas = config.max_replicas or self._min_replicas
        self._register_deadline = time.monotonic() + REGISTER_SECONDS
        self._erased_tenants: set[str] = set()  # by this process
        self._writer = TraceWriter(store)
        self._rollout = Rollout(config.trial_seconds)
        self._totals = ReplicaTotals()
        self._restarts = 0
        # Oldest first. The oldest is the canary for new drafters, and its state is the one saved.
        self._replicas: dict[str, ReplicaHandle] = {}
        self._membership = threading.Condition()  # guards the handles; never held for long
        self._update_lock = threading.RLock()  # held while changing what the replicas hold
        self._closed = threading.Event()
        self._saver = StateSaver(home, self._oldest_state)
        threading.Thread(target=self._sync_periodically, name="replica-sync", daemon=True).start()

    def register(self, name: str, engine: ActorHandle[EngineActor], node: str, new: bool) -> None:
        """Add a replica and give it the drafter. A `new` one also gets the indexes and tuner."""
        with self._update_lock:
            if self._erased_tenants and not new and name not in self._replicas:
                # It was running under an earlier coordinator, and has missed this one's erasures.
                engine.call(EngineActor.erase, sorted(self._erased_tenants)).result()
            if self._rollout.started:
                drafter = self._rollout.drafter_for(not self._replicas)
                engine.call(EngineActor.swap, drafter).result()
            if new:
                self._saver.save()
                engine.call(EngineActor.restore, self._home.read_engine_state() or {}).result()
            replica = ReplicaHandle(name, engine, node, engine.call(EngineActor.status).result())
            with self._membership:
                self._replicas[name] = replica
                self._membership.notify_all()

    def unregister(self, name: str) -> None:
        with self._membership:
            replica = self._replicas.pop(name, None)
            if replica is None:
                return
            self._totals.retire(replica.status)
            if replica.dead:
                log.warning("The replica %s has ended, and is being replaced", name)
                self._restarts += 1
            self._membership.notify_all()

    def wait_for_count(self, known: int | None) -> int:
        """Return the number of replicas once it differs from the known one, or after a while."""
        with self._membership:
            self._membership.wait_for(lambda: len(self._replicas) != known, LONG_POLL_SECONDS)
            return len(self._replicas)

    def wait_until_closed(self) -> None:
        """Return when the command is stopping. The call fails if this process ends first."""
        self._closed.wait()

    def close(self) -> None:
        self._closed.set()

    def pid(self) -> int | None:
        return None

    def swap(self, drafter: DrafterWeights | None) -> None:
        with self._update_lock:
            self._rollout.serve(drafter)
            swaps = self._start_swaps()
        rpc.wait(swaps, TRANSFER_SECONDS)  # the next rounds see to any that are slow or fail

    def idle_seconds(self) -> float:
        """Return how long the devices that learning would use have been idle.

        A trainer that shares a device is on this node, so other nodes' load is nothing to it. One
        with its own needs only some replica, to practise on.
        """
        idle = self._idle_seconds_by_replica()
        if not self._trainer_shares:
            return max(idle.values(), default=0.0)
        here = [seconds for replica, seconds in idle.items() if replica.node == self._node]
        return min(here, default=math.inf)

    def engines(self) -> list[ActorHandle[EngineActor]]:
        with self._membership:
            return [replica.engine for replica in self._replicas.values()]

    def idlest_engine(self) -> ActorHandle[EngineActor] | None:
        """Return the engine that has been idle for longest, or else the least loaded."""
        idle = self._idle_seconds_by_replica()

        def rank(replica: ReplicaHandle) -> tuple[float, int]:
            engine = replica.status["engine"]
            return -idle[replica], engine["running"] + engine["waiting"]

        with self._membership:
            return min(idle, key=rank).engine if idle else None

    def report(self) -> EngineReport:
        self._poll(POLL_SECONDS, EngineActor.status)
        with self._membership:
            replicas = list(self._replicas.values())
            totals = self._totals.combine([replica.status for replica in replicas])
            summaries = [replica.summary() for replica in replicas]
        shortage = None
        if len(replicas) < self._min_replicas:
            shortage = f"{len(replicas)} of {self._min_replicas} are serving"
        return EngineReport(totals, ReplicaSetStatus(summaries, self._restarts, shortage))

    def storage_status(self, timeout: float) -> StorageStatus:
        replicas = self._poll(POLL_SECONDS, EngineActor.storage_status, timeout / 4)
        traces = self._writer.status(timeout / 2)
        for replica in replicas:  # only they write traces, so only they drop any
            if storage := replica.last_result(EngineActor.storage_status, None):
                traces["dropped"] += storage.traces["dropped"]
                traces["unsampled"] += storage.traces["unsampled"]
                traces["error"] = traces["error"] or storage.traces["error"]
        return StorageStatus(traces, self._saver.error)

    def save(self) -> None:
        self._poll(FLUSH_SECONDS + 1, EngineActor.save)
        self._saver.save()

    def erase(self, tenants: list[str]) -> None:
        """Erase the tenants from every replica, then from the store. Fails unless all answer."""
        self._wait_for_registrations()
        with self._update_lock:
            self._erased_tenants.update(tenants)
            self._rollout.serve(None)
            with self._membership:
                replicas = list(self._replicas.values())
                in_flight = [call for replica in replicas for call in replica.pending_calls()]
            if not replicas:
                raise OSError("no replica is serving")
            rpc.gather(in_flight, ERASE_SECONDS)  # a delta or a drafter could undo the erasure
            erasures = [replica.engine.call(EngineActor.erase, tenants) for replica in replicas]
            rpc.gather(erasures, ERASE_SECONDS)
            with self._membership:
                for replica in replicas:
                    replica.discard_result(EngineActor.exchange_deltas)
                    replica.discard_result(EngineActor.swap)
                    replica.unsent_deltas.clear()
            traces_erased = self._writer.erase(tenants)
            self._saver.save_or_raise()
            traces_erased.result(ERASE_SECONDS)

    def _idle_seconds_by_replica(self) -> dict[ReplicaHandle, float]:
        """Ask the replicas. One that does not answer is not idle."""
        replicas = self._poll(POLL_SECONDS, EngineActor.idle_seconds)
        with self._membership:
            return {
                replica: 0.0
                if replica.is_pending(EngineActor.idle_seconds)
                else replica.last_result(EngineActor.idle_seconds, 0.0)
                for replica in replicas
            }

    def _wait_for_registrations(self) -> None:
        """Wait while this process is so new that a running replica may not have found it yet."""
        with self._membership:
            remaining = max(self._register_deadline - time.monotonic(), 0)
            self._membership.wait_for(lambda: len(self._replicas) >= self._max_replicas, remaining)

    def _poll(
        self,
        timeout: float,
        method: Callable[Concatenate[EngineActor, P], object],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[ReplicaHandle]:
        """Call every replica, wait for the answers, and return the replicas that are not dead.

        A replica that has let an earlier call run past the timeout is not waited for again.
        """
        calls = []
        with self._membership:
            for replica in self._replicas.values():
                call = replica.call(method, *args, **kwargs)
                if replica.pending_seconds(method) < timeout:
                    calls.append(call)
        rpc.wait(calls, timeout)
        with self._membership:
            for name, replica in list(self._replicas.items()):
                if not replica.is_pending(method) and replica.dead:
                    self.unregister(name)
            return list(self._replicas.values())

    def _oldest_state(self, force: bool) -> EngineState | None:
        with self._membership:
            oldest = next(iter(self._replicas.values()), None)
        if oldest is None:
            return None
        try:
            return oldest.engine.call(EngineActor.state, force).result(TRANSFER_SECONDS)
        except RayError as error:
            raise OSError(summary(error)) from None

    def _start_swaps(self) -> list[RemoteCall[int | None]]:
        """Send each replica the drafter that the rollout assigns to it, unless it has that one."""
        if not self._rollout.started:
            return []
        swaps = []
        with self._membership:
            for index, replica in enumerate(self._replicas.values()):
                if replica.is_pending(EngineActor.swap):
                    continue
                drafter = self._rollout.drafter_for(index == 0)
                version = drafter.version if drafter else None
                if replica.last_result(EngineActor.swap, UNKNOWN_VERSION) != version:
                    swaps.append(replica.call(EngineActor.swap, drafter))
        return swaps

    def _exchange_deltas(self) -> None:
        """Queue each replica's last delta for the others, and start its next exchange."""
        with self._membership:
            replicas = list(self._replicas.values())
            for replica in replicas:
                if replica.is_pending(EngineActor.exchange_deltas):
                    continue
                if delta := replica.last_result(EngineActor.exchange_deltas, None):
                    replica.discard_result(EngineActor.exchange_deltas)
                    for other in replicas:
                        if other is not replica:
                            other.unsent_deltas.append(delta)
                deltas = list(replica.unsent_deltas)
                replica.call(EngineActor.exchange_deltas, deltas, len(replicas))
                replica.unsent_deltas.clear()

    def _sync_periodically(self) -> None:
        while True:
            time.sleep(SYNC_SECONDS)
            with contextlib.suppress(RayError):
                replicas = self._poll(POLL_SECONDS, EngineActor.status)
                with self._update_lock:
                    if replicas:
                        canary = replicas[0].status["drafter"]
                        self._rollout.review(canary["version"], canary["asked"])
                    self._start_swaps()
                    self._exchange_deltas()
