"""The learning loop: read traces, train for a round, ask the gate, promote."""

import json
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import Any

from conf.errors import summary
from conf.schema import GateConfig, TrainConfig
from datastore.registry.model_registry import Registry
from datastore.traces.store import StoreAddress, TraceStore
from serving.models.draft.drafter import Blueprint
from serving.ops.memory import release_freed_memory
from training.budget import Agenda
from training.context import Engine, Post
from training.data.replay_buffer import Example, Replay
from training.optim.checkpoints import Checkpoints
from training.optim.worker_group import Crew, CrewLostError
from training.recipes.base import Tensors
from training.recipes.registry import course_for
from training.release.canary import Steward
from training.release.deployment import Champion, Reign
from training.release.gate import judge
from training.throttle import Pacer, StoppedError

log = logging.getLogger(__name__)

LOG_EVERY = 8
RETRY_SECONDS = 10


class Learner:
    def __init__(
        self,
        blueprint: Blueprint,
        address: StoreAddress,
        mlflow_uri: str | None,
        config: TrainConfig,
        gate: GateConfig,
        engine: Engine,
        post: Post,
    ) -> None:
        self._config, self._gate, self._post = config, gate, post
        self._course, self._store = course_for(blueprint, config, post.device), TraceStore(address)
        self._registry = Registry(mlflow_uri, address.home, address.scope + blueprint.fingerprint)
        self._champion = Champion(self._registry, blueprint, engine.serve)
        self._replay = Replay(
            self._course.teacher_on_device, self._store.features.get, gate.hold_out
        )
        self._stop, self._hurry, self._caught_up = (threading.Event() for _ in range(3))
        idle = (lambda: math.inf) if post.own_device else engine.idle_seconds
        self._pacer = Pacer(idle, config.share, self._stop, post.cores)
        self._agenda, self._checkpoints = Agenda(post.desk, config), Checkpoints(post.desk, config)
        self._cursor: str | None = None
        self._crew: Crew | None = None
        self._student_of: Reign | None = None  # None until the crew has a drafter to train
        self._run: str | None = None
        self._candidates: deque[dict[str, Any]] = deque(maxlen=32)
        self._state, self._error = "waiting", ""
        self._kept_versions = address.config.versions
        self._registry.aliases()  # fails now if MLflow is out of reach
        self._steward = Steward(self._champion, self._course, self._store, engine.live)
        self._known = self._champion.reign
        if not self._known.version and not self._steward.error:
            engine.serve(None)  # an earlier trainer may have left one there

    def status(self) -> dict[str, Any]:
        progress = self._agenda.progress
        return {
            "state": self._state if self._config.enabled else "off",
            "error": self._error or None,
            "registry_error": self._steward.error,
            "silent_seconds": time.monotonic() - self._pacer.last_seen,
            "steps": progress.steps,
            "steps_owed": int(progress.owed),
            "asleep": self._agenda.asleep,
            "drift": self._agenda.drift.score,
            "shifts": progress.shifts,
            "training_traces": len(self._replay.training),
            "held_out_traces": len(self._replay.held_out),
            "decisions": {"promoted": progress.promoted, "declined": progress.declined},
            "rollbacks": self._champion.rollbacks,
            "candidates": list(self._candidates),
        }

    def catch_up(self) -> None:
        """Returns once every stored trace has had its training, or a round has failed."""
        self._caught_up.clear()
        self._hurry.set()
        self._caught_up.wait()

    def reseat(self) -> None:
        self._champion.reseat()

    def stop(self) -> None:
        self._stop.set()

    def run(self) -> None:
        """Until it is stopped, or raises CrewLostError."""
        threading.Thread(target=self._steward.run, args=[self._stop], daemon=True).start()
        try:
            while not self._stop.is_set():
                hurry = self._hurry.is_set()
                if (rest := self._turn(hurry)) and hurry:
                    self._hurry.clear()
                    self._caught_up.set()
                self._stop.wait(rest)
            self._caught_up.set()
        finally:
            if self._run:
                self._registry.end_run(self._run)

    def _turn(self, hurry: bool) -> float:
        """Returns the seconds to rest."""
        try:
            self._pacer.restart()
            self._read_traces()
            if self._known is not self._champion.reign:  # a rollback leaves something to win back
                self._known = self._champion.reign
                self._agenda.wake()
            work = self._due(hurry)
            self._state = "training" if work else "pinned" if self._champion.pinned else "waiting"
            if work:
                self._pacer.restart()
                self._pacer.wait()
                self._run = self._run or self._registry.start_run("drafter", asdict(self._config))
                work(self._run)
                release_freed_memory()
            self._error = ""
            return 0 if work else 1
        except StoppedError:
            return 0
        except CrewLostError:
            raise
        except Exception as error:  # whatever failed, start again from the checkpoint
            if summary(error) != self._error:
                log.warning("Learning failed, and will be tried again: %s", summary(error))
            self._state, self._error = "failing", summary(error)
            if isinstance(error, FloatingPointError):
                self._post.desk.discard_checkpoint()
            self._student_of = None
            return RETRY_SECONDS

    def _read_traces(self) -> None:
        while self._config.enabled and (entries := self._store.read(self._cursor)):
            for self._cursor, trace in entries:
                usable = trace.shared or self._config.adapters
                self._agenda.add(trace, self._replay.add(trace) if usable else 0)
            self._replay.forget_evicted(self._store.features.has)

    def _due(self, hurry: bool) -> Callable[[str], None] | None:
        progress, start = self._agenda.progress, self._course.blueprint.start
        held_out = {entry.trace.conversation for entry in self._replay.held_out}
        if self._champion.pinned or len(held_out) < self._gate.min_conversations:
            return None
        if start and progress.start_tried != str(start):
            return self._try_start
        enough = len(self._replay.shared) >= self._config.min_traces
        return self._round if enough and self._agenda.has_work(hurry) else None

    def _try_start(self, run: str) -> None:
        blueprint = self._course.blueprint
        weights, exam = self._post.desk.read_start(blueprint), self._replay.held_out_examples()
        self._put_to_gate(weights, exam, self._champion.reign, run, origin="train.start")
        self._agenda.progress.start_tried = str(blueprint.start)
        self._agenda.save()

    def _round(self, run: str) -> None:
        crew = self._crew = self._crew or Crew(self._course, self._post.peers)
        reign = self._champion.reign
        if self._student_of is not reign:  # after a rollback, what came of that version goes too
            if (saved := self._checkpoints.load(reign.version)) is None:
                trained, fixed = self._course.begin(reign.weights, self._replay)
                saved = {"trained": trained, "fixed": fixed}, 0, []
            state, steps, tenants = saved
            self._replay.tenants.update(tenants)
            crew.begin(state, steps, self._config.zero)
            self._student_of = reign
        crew.revise(self._course.revise(crew.distiller.fixed, self._replay))
        try:
            if not self._train(crew, run):
                return
            candidate = self._course.weights(crew.distiller.average(), crew.distiller.fixed)
            exam = self._course.tune(candidate, self._replay, self._pacer.wait)
            self._student_of = self._put_to_gate(candidate, exam, reign, run) or reign
        except StoppedError:
            pass
        self._save(crew)

    def _train(self, crew: Crew, run: str) -> bool:
        """False if the champion has changed meanwhile."""
        config, progress, losses = self._config, self._agenda.progress, []
        share = -(-config.batch_tokens // crew.size)
        for _ in range(self._agenda.round_steps()):
            self._pacer.wait()
            self._read_traces()
            if self._champion.pinned or self._student_of is not self._champion.reign:
                return False
            fixed = crew.distiller.fixed
            batches = [self._course.batch(fixed, self._replay, share) for _ in range(crew.size)]
            if progress.owed < 1 or not all(batches):
                break
            losses.append(crew.step(batches))
            self._agenda.stepped()
            if len(losses) == LOG_EVERY:
                self._registry.log(run, progress.steps, {"loss": sum(losses) / LOG_EVERY})
                losses.clear()
                release_freed_memory()
            if self._checkpoints.due:
                self._save(crew)
        return True

    def _save(self, crew: Crew) -> None:
        if self._student_of and crew.distiller.steps:
            steps, version = crew.distiller.steps, self._student_of.version
            self._checkpoints.save(crew.state, steps, version, self._replay.tenants)
        self._agenda.save()

    def _put_to_gate(
        self, candidate: Tensors, exam: Iterable[Example], rival: Reign, run: str, **tags: str
    ) -> Reign | None:
        new, old = map(self._course.replayer, (candidate, rival.weights))
        verdict = judge(new, old, self._paced(exam), self._gate)
        step, scores, reign = self._agenda.progress.steps, verdict.scores(), None
        self._registry.log(run, step, {**scores, "drift": self._agenda.drift.score})
        if verdict.promote:
            settings = json.dumps({"train": asdict(self._config), "gate": asdict(self._gate)})
            about = {**scores, **(tags or self._replay.window()), "config": settings}
            reign = self._champion.promote(candidate, rival, run, step, about, self._replay.tenants)
        outcome = {"time": time.time(), "step": step, "version": reign and reign.version}
        self._candidates.append(outcome | scores)
        self._agenda.judged(promoted=reign is not None)
        if reign:
            self._registry.prune(self._kept_versions)
        return reign

    def _paced(self, examples: Iterable[Example]) -> Iterator[Example]:
        for example in examples:
            self._pacer.wait()
            yield example
