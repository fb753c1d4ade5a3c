"""The process that holds the target."""

import logging
import os
import threading
import time
from typing import Any

from tokenizers import Tokenizer

from actors.channel import Sender
from conf.schema import DraftConfig, EngineConfig
from datastore.home import Home
from datastore.traces import StoreAddress, TraceStore, TraceWriter
from serving.engine.build import assemble
from serving.engine.messages import Request
from serving.engine.runner import Runner
from serving.models.drafter import Blueprint, Drafter
from serving.models.target import Target
from serving.ops.memory import release_freed_memory
from serving.ops.select import select_backend

log = logging.getLogger(__name__)

SAVE_SECONDS = 30


class EngineActor:
    def start(
        self,
        blueprint: Blueprint,
        tokenizer: str,
        int8: bool,
        config: EngineConfig,
        draft: DraftConfig,
        home: Home,
        address: StoreAddress,
        channel: str,
    ) -> None:
        self._home, self._store = home, TraceStore(address)
        self._writer = TraceWriter(self._store)
        backend = select_backend(config, (checkpoint := blueprint.target).spec.head_dim)
        target, decode = (
            Target(checkpoint, backend, int8=int8),
            Tokenizer.from_str(tokenizer).decode,
        )
        self._parts = assemble(target, blueprint, decode, config, draft, self._writer.offer)
        if state := home.read_engine_state():
            self._parts.restore(state)
        release_freed_memory()
        self._runner = Runner(self._parts.engine, Sender(channel))
        self._saving, self._saved_at = threading.Lock(), 0
        threading.Thread(target=self._keep_saving, name="saver", daemon=True).start()

    def submit(self, requests: list[Request]) -> None:
        self._runner.between_steps(lambda: list(map(self._parts.engine.add, requests)))

    def abort(self, ids: list[str]) -> None:
        self._runner.between_steps(lambda: list(map(self._parts.engine.abort, ids)))

    def pid(self) -> int:
        return os.getpid()

    def idle_seconds(self) -> float:
        return self._runner.idle_seconds()

    def swap(self, drafter: Drafter | None) -> None:
        version = drafter.version if drafter else None
        if version != self._parts.learned.version:  # a restarted trainer does not know
            prepared = self._parts.learned.prepare(drafter)
            self._runner.between_steps(lambda: self._parts.swap(prepared, version))

    def status(self) -> dict[str, Any]:
        return self._runner.between_steps(self._parts.status)

    def trace_status(self) -> dict[str, Any]:
        self._writer.flush(seconds=0.2)
        status = {"dropped": self._writer.dropped, "error": self._writer.error}
        try:
            stored, size = self._store.traces.size()
        except Exception as error:  # the status has to answer most when the store does not
            return {**status, "stored": None, "bytes": None, "error": str(error)}
        return {**status, "stored": stored, "bytes": size}

    def save(self) -> None:
        """Writes out the queued traces, the index and the tuner's state."""
        self._writer.flush(seconds=5)
        with self._saving:
            generated = self._parts.engine.counts["generated_tokens"]
            if generated != self._saved_at:
                self._home.write_engine_state(self._runner.between_steps(self._parts.state))
                self._saved_at = generated

    def _keep_saving(self) -> None:
        while True:
            time.sleep(SAVE_SECONDS)
            release_freed_memory()
            try:
                self.save()
            except OSError as error:
                log.warning("Could not save the index and the tuner: %s", error)
