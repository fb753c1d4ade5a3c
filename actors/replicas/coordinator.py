"""Makes the replicas look like one engine to the trainer and the command, and passes news between
them. It runs beside home. No request goes through it, so they are served while it restarts."""

import contextlib
import math
import threading
import time
from typing import Any

import ray
from ray.exceptions import RayError

from actors.engine.state_saver import StateSaver
from actors.replicas.file_server import FileServer
from actors.replicas.handle import ReplicaHandle
from conf.errors import summary
from conf.schema import PlacementConfig
from datastore.home import Home
from datastore.traces.store import StoreAddress, TraceStore
from datastore.traces.writer import TraceWriter
from serving.engine.replica_delta import Status, add, combine, counters
from serving.models.draft.drafter import DrafterWeights
from training.release.rollout import Rollout
from training.state_store import TrainerStateStore

ROUND_SECONDS = 2
ANSWER_SECONDS = 0.7  # after which a replica's last answer stands
WORK_SECONDS = 300


class ReplicaCoordinator(FileServer):
    def __init__(
        self,
        home: Home,
        address: StoreAddress,
        state_store: TrainerStateStore,
        config: PlacementConfig,
    ) -> None:
        store = TraceStore(address)
        super().__init__(features=store.features, state_store=state_store)
        self._home, self._writer, self._least = home, TraceWriter(store), config.replicas or 1
        self._rollout, self._saver = Rollout(config.trial_seconds), StateSaver(home, self._state)
        self._members: dict[str, ReplicaHandle] = {}  # the first is the one that tries new drafters
        self._roster = threading.Condition()  # over the members; never held for long
        self._changing = threading.RLock()  # over what they hold
        self._gone: Status = {}
        self._like: Status = {}
        self._deaths, self._closed = 0, threading.Event()
        threading.Thread(target=self._keep_up, name="hub", daemon=True).start()

    def enlist(self, name: str, engine: Any, node: str, new: bool) -> None:
        """A new one first gets the drafter, the index and the tuner."""
        with self._changing:
            if self._rollout.started:
                ray.get(engine.swap.remote(self._rollout.drafter_for(not self._members)))
            if new:
                self._saver.save()
                ray.get(engine.restore.remote(self._home.read_engine_state() or {}))
            member = ReplicaHandle(engine, node, ray.get(engine.status.remote()))
            with self._roster:
                self._members[name] = member
                self._roster.notify_all()

    def dismiss(self, name: str) -> None:
        with self._roster:
            if member := self._members.pop(name, None):
                self._gone = add(self._gone, counters(member.status))
                self._deaths += member.dead
                self._roster.notify_all()

    def count(self, known: int = -1) -> int:
        """Returns once it is not the known one, or after a while."""
        with self._roster:
            self._roster.wait_for(lambda: len(self._members) != known, 10)
            return len(self._members)

    def live(self) -> None:
        """Fails when this process ends, and returns when the command is stopping."""
        self._closed.wait()

    def close(self) -> None:
        self._closed.set()

    def pid(self) -> None:
        """No one process holds the model."""

    def swap(self, drafter: DrafterWeights | None) -> None:
        with self._changing:
            self._rollout.serve(drafter)
            calls = self._hand_out()
        if calls:  # the next rounds see to any that are slow or fail
            ray.wait(calls, num_returns=len(calls), timeout=20)

    def idle_seconds(self) -> float:
        members = self._poll("idle_seconds").values()
        return min((each.answers.get("idle_seconds", 0) for each in members), default=math.inf)

    def status(self) -> Status:
        members = self._poll("status")
        with self._roster:
            live = [each.status for each in self._members.values()]
            self._like = live[0] if live else self._like
            status = combine(live, self._gone, self._like) if self._like else {"engine": {}}
        status["engine"] |= {"restarts": self._deaths, "replicas": len(members)}
        status["replicas"] = [_brief(*each) for each in members.items()]
        shortage = f"{len(members)} of {self._least} are serving"
        return status | {"shortage": shortage if len(members) < self._least else None}

    def storage(self, seconds: float) -> Status:
        found = [m.answers.get("storage") for m in self._poll("storage", seconds / 4).values()]
        theirs = [each["traces"] for each in found if each]
        traces = self._writer.status(seconds / 2)
        for name in ("dropped", "unsampled"):
            traces[name] = sum(each[name] for each in theirs)
        traces["error"] = next((each["error"] for each in (traces, *theirs) if each["error"]), None)
        return {"traces": traces, "save_error": self._saver.error}

    def save(self) -> None:
        self._poll("save", patience=6)
        self._saver.save()

    def erase(self, tenants: list[str]) -> None:
        """Fails unless every replica has answered, and is then tried again."""
        with self._changing:
            self._rollout.serve(None)
            with self._roster:
                members = list(self._members.values())
                calls = [call for each in members for call in each.pending.values()]
            if not members:
                raise OSError("no replica is serving")
            ray.get(calls, timeout=WORK_SECONDS)  # news and drafters that are on their way
            ray.get([each.engine.erase.remote(tenants) for each in members], timeout=WORK_SECONDS)
            with self._roster:
                for member in members:
                    member.is_busy("exchange")
                    member.is_busy("swap")
                    member.answers = {"status": member.status}
                    member.mail.clear()
            erased = self._writer.erase(tenants)
            self._saver.save_or_raise()
            erased.result(WORK_SECONDS)

    def _poll(
        self, method: str, *arguments: Any, patience: float = ANSWER_SECONDS
    ) -> dict[str, ReplicaHandle]:
        with self._roster:
            calls = [member.ask(method, *arguments) for member in self._members.values()]
        if calls:
            ray.wait(calls, num_returns=len(calls), timeout=patience)
        with self._roster:
            for name, member in list(self._members.items()):
                if not member.is_busy(method) and member.dead:
                    self.dismiss(name)
            return dict(self._members)

    def _state(self, anyway: bool) -> Status | None:
        with self._roster:
            first = next(iter(self._members.values()), None)
        try:
            return ray.get(first.engine.state.remote(anyway), timeout=20) if first else None
        except RayError as error:
            raise OSError(summary(error)) from None

    def _hand_out(self) -> list[Any]:
        calls = []
        with self._roster:
            for place, member in enumerate(self._members.values() if self._rollout.started else ()):
                wanted = self._rollout.drafter_for(place == 0)
                version = wanted and wanted.version
                if not member.is_busy("swap") and member.answers.get("swap", -1) != version:
                    calls.append(member.ask("swap", wanted))
        return calls

    def _pass_news(self) -> None:
        with self._roster:
            members = list(self._members.values())
            for member in (each for each in members if not each.is_busy("exchange")):
                if news := member.answers.pop("exchange", None):
                    for other in members:
                        other.mail += [news] * (other is not member)
                member.ask("exchange", list(member.mail), len(members))
                member.mail.clear()

    def _keep_up(self) -> None:
        while True:
            time.sleep(ROUND_SECONDS)
            with contextlib.suppress(RayError):
                first = next(iter(self._poll("status").values()), None)
                with self._changing:
                    if first:
                        drafter = first.status["drafter"]
                        self._rollout.review(drafter["version"], drafter["asked"])
                    self._hand_out()
                    self._pass_news()


def _brief(name: str, member: ReplicaHandle) -> Status:
    engine = member.status["engine"]
    return {
        "name": name,
        "node": member.node,
        "drafter": member.status["drafter"]["version"],
        "index_tokens": member.status["index"]["tokens"],
        **{key: engine[key] for key in ("running", "waiting", "generated_tokens")},
    }
