"""The learning loop: read traces, train for a round, ask the gate, promote."""

import json
import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from conf.schema import GateConfig, TrainConfig
from datastore.files import read_document, write_document
from datastore.registry import Registry
from datastore.traces import StoreAddress, TraceStore
from serving.models.checkpoint import Checkpoint
from serving.models.head import Drafter
from serving.ops.memory import release_freed_memory
from training.champion import Champion
from training.distiller import Distiller
from training.gate import judge
from training.pacer import Pacer, StoppedError
from training.replay import Example, Replay
from training.steward import Steward
from training.student import Student, fresh_head, tap_scale
from training.teacher import Teacher

log = logging.getLogger(__name__)

PROGRESS_FORMAT = 1
SHORTEST_ROUND = 32  # steps
MOST_OWED = 4096  # steps; a trainer that has fallen further behind forgives the rest
LOG_EVERY = 8
RETRY_SECONDS = 10


@dataclass
class Progress:
    steps: int = 0
    owed: float = 0.0  # steps that the traces so far have earned and not had
    last_trace: str | None = None


class Learner:
    """Each trace earns the steps that pass over it `epochs` times. With none owed, it sleeps."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        address: StoreAddress,
        mlflow_uri: str | None,
        config: TrainConfig,
        gate: GateConfig,
        serve: Callable[[Drafter | None], None],
        live: Callable[[], dict[str, Any]],
        idle_seconds: Callable[[], float],
    ) -> None:
        self._config, self._gate, self._stop = config, gate, threading.Event()
        self._store = TraceStore(address)
        self._registry = Registry(mlflow_uri, address.home, checkpoint.fingerprint)
        self._champion = Champion(self._registry, checkpoint, serve)
        self._teacher = Teacher(checkpoint)
        self._replay = Replay(self._teacher, self._store.features.get, gate.hold_out)
        self._pacer = Pacer(idle_seconds, config.share, self._stop)
        self._progress_file = address.home / "trainer.json"
        self._saved = Progress(**read_document(self._progress_file, PROGRESS_FORMAT) or {})
        self._progress = Progress(self._saved.steps)
        self._cursor: str | None = None
        self._distiller: Distiller | None = None
        self._run: str | None = None
        self._candidates: deque[dict[str, Any]] = deque(maxlen=32)
        self._state, self._error = "waiting", ""
        self._hurry, self._caught_up = threading.Event(), threading.Event()
        self._kept_versions = address.config.versions
        self._student_of = self._champion.reign
        self._registry.aliases()  # fails now if MLflow is out of reach
        self._steward = Steward(self._champion, self._teacher, self._store, live)

    def status(self) -> dict[str, Any]:
        return {
            "state": self._state if self._config.enabled else "off",
            "error": self._error or self._steward.error,
            "steps": self._progress.steps,
            "steps_owed": int(self._progress.owed),
            "training_traces": len(self._replay.training),
            "held_out_traces": len(self._replay.held_out),
            "candidates": list(self._candidates),
        }

    def catch_up(self) -> None:
        """Returns once every stored trace has had its training, or a round has failed."""
        self._caught_up.clear()
        self._hurry.set()
        self._caught_up.wait()

    def stop(self) -> None:
        self._stop.set()

    def run(self) -> None:
        threading.Thread(target=self._steward.run, args=[self._stop], daemon=True).start()
        while not self._stop.is_set():
            hurry, rest = self._hurry.is_set(), 1
            try:
                self._read_traces()
                if self._round_is_due(hurry):
                    self._state = "training"
                    self._round()
                    self._error = ""
                    continue
                self._state, self._error = "pinned" if self._champion.pinned else "waiting", ""
            except StoppedError:
                break
            except Exception as error:  # whatever failed, start again from the champion
                self._state, self._error = "failing", f"{type(error).__name__}: {error}"
                log.warning("Learning failed, and will be tried again: %s", self._error)
                self._distiller, rest = None, RETRY_SECONDS
            if hurry:
                self._hurry.clear()
                self._caught_up.set()
            self._stop.wait(rest)
        self._caught_up.set()
        if self._run:
            self._registry.end_run(self._run)

    def _read_traces(self) -> None:
        progress, config = self._progress, self._config
        while config.enabled and (entries := self._store.read(self._cursor)):
            for self._cursor, trace in entries:
                earned = self._replay.add(trace) * config.epochs / config.batch_tokens
                progress.owed, progress.last_trace = (
                    min(progress.owed + earned, MOST_OWED),
                    trace.id,
                )
                if trace.id == self._saved.last_trace:  # an earlier process trained up to here
                    progress.owed = self._saved.owed
            self._replay.forget_evicted(self._store.features.has)

    def _round_is_due(self, hurry: bool) -> bool:
        held_out = {entry.trace.conversation for entry in self._replay.held_out}
        return (
            not self._champion.pinned
            and self._progress.owed >= (1 if hurry else SHORTEST_ROUND)
            and len(self._replay.training) >= self._config.min_traces
            and len(held_out) >= self._gate.min_conversations
        )

    def _round(self) -> None:
        config, progress = self._config, self._progress
        self._pacer.restart()
        self._pacer.wait()
        self._run = self._run or self._registry.start_run("head", asdict(config))
        if not self._distiller or self._student_of is not self._champion.reign:
            self._student_of = self._champion.reign  # after a rollback, what came of it goes too
            self._distiller = self._new_distiller()
        distiller = self._distiller
        distiller.student.set_vocabulary(self._replay.vocabulary(config.vocabulary))
        # Rounds double, so that the first drafter comes soon and later ones are worth a version.
        losses = []
        for _ in range(min(max(progress.steps, SHORTEST_ROUND), config.round_steps)):
            self._pacer.wait()
            self._read_traces()
            if self._champion.pinned or self._student_of is not self._champion.reign:
                return
            if progress.owed < 1 or not (batch := self._replay.batch(config.batch_tokens)):
                break
            losses.append(distiller.step(batch))
            progress.steps += 1
            progress.owed -= 1
            if len(losses) == LOG_EVERY:
                self._registry.log(self._run, progress.steps, {"loss": sum(losses) / LOG_EVERY})
                losses.clear()
                release_freed_memory()
        self._put_to_gate(distiller, self._run)
        write_document(self._progress_file, PROGRESS_FORMAT, asdict(progress))
        release_freed_memory()

    def _new_distiller(self) -> Distiller:
        sample = self._replay.batch(4 * self._config.batch_tokens)
        if not sample:
            raise RuntimeError("no trace still has its features; raise store.feature_mb")
        scale = tap_scale(sample, self._teacher.spec.width)
        start = self._student_of.weights or fresh_head(self._teacher, scale)
        student = Student(self._teacher, start, scale, self._config.unroll)
        return Distiller(student, self._config.learning_rate)

    def _put_to_gate(self, distiller: Distiller, run: str) -> None:
        candidate, step = distiller.candidate(), self._progress.steps
        verdict = judge(
            candidate, self._student_of.weights, self._teacher, self._exam(), self._gate
        )
        scores = {
            "candidate_tokens_per_pass": verdict.candidate,
            "champion_tokens_per_pass": verdict.champion,
            "held_out_conversations": verdict.conversations,
            "promoted": int(verdict.promote),
            **({"margin": verdict.margin} if math.isfinite(verdict.margin) else {}),
        }
        self._registry.log(run, step, scores)
        version = None
        if verdict.promote:
            settings = json.dumps({"train": asdict(self._config), "gate": asdict(self._gate)})
            tags = {**scores, **self._replay.window(), "config": settings}
            if reign := self._champion.promote(candidate, self._student_of, run, step, tags):
                self._student_of, version = reign, reign.version
        self._candidates.append({"step": step, "version": version, **scores})
        if version:
            self._registry.prune(self._kept_versions)

    def _exam(self) -> Iterator[Example]:
        for example in self._replay.held_out_examples():
            self._pacer.wait()
            yield example
