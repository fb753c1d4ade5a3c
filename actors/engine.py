"""The process that holds the target. Ray replaces it under the same handle, and it is then started
again, so calls that arrive meanwhile wait for that."""

import logging
import os
import threading
import time
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from actors.channel import Sender
from conf.errors import summary
from conf.schema import DraftConfig, EngineConfig
from datastore.home import Home
from datastore.traces import StoreAddress, TraceStore
from datastore.writer import TraceWriter
from serving.engine.build import assemble
from serving.engine.grammar import Grammars
from serving.engine.messages import Request
from serving.engine.runner import Runner
from serving.models.drafter import Blueprint, Drafter
from serving.models.target import Target
from serving.ops.memory import release_freed_memory
from serving.ops.select import select_backend

log = logging.getLogger(__name__)

SAVE_SECONDS = 30


@dataclass(frozen=True)
class EngineSetup:
    blueprint: Blueprint
    tokenizer: str
    eos: tuple[int, ...]
    int8: bool
    config: EngineConfig
    draft: DraftConfig
    home: Home
    address: StoreAddress


class EngineActor:
    def __init__(self) -> None:
        self._started, self._life = threading.Event(), -1
        self._saving, self._saved = threading.Lock(), (0, 0)
        self._save_error: str | None = None

    def start(self, setup: EngineSetup, channel: str, life: int) -> None:
        self._home, self._retention = setup.home, setup.address.config.seconds
        self._writer = TraceWriter(TraceStore(setup.address))
        spec = (checkpoint := setup.blueprint.target).spec
        self._parts = assemble(
            Target(checkpoint, select_backend(setup.config, spec.head_dim), int8=setup.int8),
            setup.blueprint,
            Tokenizer.from_str(setup.tokenizer).decode,
            setup.config,
            setup.draft,
            self._writer.offer,
            Grammars(setup.tokenizer, spec.vocabulary, setup.eos),
            self._retention,
        )
        if state := setup.home.read_engine_state():
            self._parts.restore(state)
        self._saved = self._progress()
        release_freed_memory()
        self._runner, self._life = Runner(self._parts.engine, Sender(channel)), life
        threading.Thread(target=self._keep_saving, name="saver", daemon=True).start()
        threading.Thread(target=self._end_with_runner, name="ender", daemon=True).start()
        self._started.set()

    def submit(self, requests: list[Request], life: int) -> bool:
        """False if they were meant for an earlier process."""
        if life != self._life:
            return False
        jobs = list(map(self._parts.engine.prepare, requests))
        self._runner.between_steps(lambda: list(map(self._parts.engine.add, jobs)))
        return True

    def abort(self, ids: list[str]) -> None:
        if self._started.is_set():
            self._runner.between_steps(lambda: list(map(self._parts.engine.abort, ids)))

    def pid(self) -> int:
        return os.getpid()

    def idle_seconds(self) -> float:
        self._started.wait()
        return self._runner.idle_seconds()

    def swap(self, drafter: Drafter | None) -> None:
        self._started.wait()
        version = drafter.version if drafter else None
        if version != self._parts.learned.version:  # a restarted trainer does not know
            prepared = self._parts.learned.prepare(drafter)
            self._runner.between_steps(lambda: self._parts.swap(prepared, version))

    def status(self) -> dict[str, Any]:
        self._started.wait()
        return self._runner.between_steps(self._parts.status)

    def storage(self, seconds: float) -> dict[str, Any]:
        self._started.wait()
        return {"traces": self._writer.status(seconds), "save_error": self._save_error}

    def save(self) -> None:
        """Writes out the queued traces, the index and the tuner's state."""
        self._started.wait()
        self._writer.flush(seconds=5)
        self._save_state()

    def erase(self, tenants: list[str]) -> None:
        """The trainer brings a drafter back, once it knows which ones may stay."""
        self.swap(None)
        self._runner.between_steps(lambda: list(map(self._parts.erase, tenants)))
        erased = self._writer.erase(tenants)
        self._save_state(anyway=True)
        erased.result(timeout=300)
        if self._save_error:
            raise OSError(self._save_error)

    def _progress(self) -> tuple[int, int]:
        return self._parts.engine.counts["generated_tokens"], self._parts.history.tokens

    def _save_state(self, anyway: bool = False) -> None:
        def changed_state() -> tuple[tuple[int, int], dict[str, Any] | None]:
            self._parts.history.expire(time.time() - self._retention)
            progress = self._progress()
            return progress, self._parts.state() if due or progress != self._saved else None

        with self._saving:
            due = anyway or self._save_error
            progress, state = self._runner.between_steps(changed_state)
            try:
                if state:
                    self._home.write_engine_state(state)
                self._saved, self._save_error = progress, None
            except OSError as error:
                if not self._save_error:
                    log.warning("The index and the tuner cannot be saved: %s", error)
                self._save_error = summary(error)

    def _keep_saving(self) -> None:
        while True:
            time.sleep(SAVE_SECONDS)
            release_freed_memory()
            self._save_state()

    def _end_with_runner(self) -> None:
        self._runner.thread.join()
        os._exit(1)
