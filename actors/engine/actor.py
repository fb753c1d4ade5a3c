"""The process that holds the target, or its first rank. Ray may replace it under the same handle,
and it is then started again, so calls that arrive meanwhile wait for that."""

import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer
from torch import Tensor

from actors.cluster.resources import ResourcePlan
from actors.engine.output_channel import Sender
from actors.engine.state_saver import SAVE_SECONDS, StateSaver
from actors.engine.tensor_parallel import start_ranks
from conf.schema import DraftConfig, EngineConfig
from datastore.home import Home
from datastore.records import Acceptance, Trace
from datastore.traces.store import StoreAddress, TraceStore
from datastore.traces.writer import TraceWriter
from serving.core.request import Request
from serving.core.status import EngineStatus
from serving.engine.builder import build_engine
from serving.engine.loop import EngineLoop
from serving.engine.replica_delta import MOST_REPLIES, ReplicaDelta
from serving.models.causal_lm import CausalLM
from serving.models.draft.drafter import DrafterSpec, DrafterWeights
from serving.ops.memory import release_freed_memory
from serving.sampling.grammar import GrammarCompiler
from serving.spec_decode.context import Corpus


@dataclass(frozen=True)
class EngineSetup:
    drafter_spec: DrafterSpec
    tokenizer: str
    eos: tuple[int, ...]
    int8: bool
    config: EngineConfig
    draft: DraftConfig
    corpora: Sequence[Corpus]
    resources: ResourcePlan
    store_address: StoreAddress
    home: Home | None  # a replica has none: the hub looks after it and the stores


class EngineActor:
    def __init__(self) -> None:
        self._started, self._life = threading.Event(), -1
        self._saver: StateSaver | None = None
        self._given = (0, 0)
        self._untold: deque[Trace] = deque(maxlen=0)

    def start(self, setup: EngineSetup, group: Any, channel: str, life: int) -> None:
        self._retention = setup.store_address.config.seconds
        self._writer = TraceWriter(TraceStore(setup.store_address), expires=bool(setup.home))
        spec = (checkpoint := setup.drafter_spec.target).spec
        ranks = start_ranks(setup.config, spec.head_dim, setup.resources, group)
        self._core = build_engine(
            ranks.build(CausalLM, checkpoint, ranks.backend, setup.int8, ranks),
            setup.config,
            setup.draft,
            drafter_spec=setup.drafter_spec,
            decode=Tokenizer.from_str(setup.tokenizer).decode,
            on_trace=self._trace,
            grammars=GrammarCompiler(setup.tokenizer, spec.vocab_size, setup.eos),
            retention=self._retention,
            corpora=setup.corpora,
        )
        if setup.home:
            self._core.restore(setup.home.read_engine_state() or {})
            self._given, self._saver = self._progress(), StateSaver(setup.home, self.state)
        else:
            self._untold = deque(maxlen=MOST_REPLIES)
        release_freed_memory()
        self._loop, self._life = EngineLoop(self._core.engine, Sender(channel)), life
        threading.Thread(target=self._keep_house, name="housekeeper", daemon=True).start()
        threading.Thread(target=self._end_with_loop, name="ender", daemon=True).start()
        self._started.set()

    def submit(self, requests: list[Request], life: int) -> bool:
        """False if they were meant for an earlier process."""
        if life != self._life:
            return False
        seqs = list(map(self._core.engine.prepare, requests))
        self._loop.between_steps(lambda: list(map(self._core.engine.add, seqs)))
        return True

    def abort(self, ids: list[str]) -> None:
        if self._started.is_set():
            self._loop.between_steps(lambda: list(map(self._core.engine.abort, ids)))

    def pid(self) -> int:
        return os.getpid()

    def idle_seconds(self) -> float:
        self._started.wait()
        return self._loop.idle_seconds()

    def swap(self, drafter: DrafterWeights | None) -> int | None:
        self._started.wait()
        version = drafter.version if drafter else None
        if version != self._core.trained.version:  # a restarted trainer does not know
            prepared = self._core.trained.prepare(drafter)
            self._loop.between_steps(lambda: self._core.swap(prepared, version))
        return version

    def status(self) -> EngineStatus:
        self._started.wait()
        return self._loop.between_steps(self._core.status)

    def storage(self, seconds: float) -> dict[str, Any]:
        self._started.wait()
        error = self._saver.error if self._saver else None
        return {"traces": self._writer.status(seconds), "save_error": error}

    def save(self) -> None:
        """Writes out the queued traces, the index and the tuner's state."""
        self._started.wait()
        self._writer.flush(seconds=5)
        if self._saver:
            self._saver.save()

    def state(self, anyway: bool) -> dict[str, Any] | None:
        """None if it has not changed since the last time."""

        def changed() -> dict[str, Any] | None:
            before, self._given = self._given, self._progress()
            return self._core.state() if anyway or before != self._given else None

        self._started.wait()
        return self._loop.between_steps(changed)

    def restore(self, state: dict[str, Any]) -> None:
        self._loop.between_steps(lambda: self._core.restore(state))

    def exchange(self, others: list[ReplicaDelta], replicas: int) -> ReplicaDelta:
        """Takes in what the other replicas have learned, and returns what this one has."""

        def trade() -> ReplicaDelta:
            for news in others:
                self._core.apply_delta(news)
            replies = [self._untold.popleft() for _ in range(len(self._untold))]
            return ReplicaDelta(replies, self._core.engine.speculator.tuner.take_delta())

        self._writer.rate_limit.replicas = replicas
        return self._loop.between_steps(trade)

    def erase(self, tenants: list[str]) -> None:
        """The trainer brings a drafter back, once it knows which ones may stay."""
        self.swap(None)
        self._loop.between_steps(lambda: list(map(self._core.erase, tenants)))
        self._untold.clear()
        if self._saver:
            erased = self._writer.erase(tenants)
            self._saver.save_or_raise()
            erased.result(timeout=300)
        elif not self._writer.flush(seconds=300):
            raise TimeoutError("a replica's traces are still waiting to be written")

    def _trace(self, trace: Trace, acceptance: Acceptance, features: Tensor) -> None:
        if self._writer.offer(trace, acceptance, features):
            self._untold.append(trace)

    def _progress(self) -> tuple[int, int]:
        return self._core.engine.counts["generated_tokens"], self._core.history.tokens

    def _keep_house(self) -> None:
        while True:
            self._loop.between_steps(lambda: self._core.expire(time.time() - self._retention))
            time.sleep(SAVE_SECONDS)
            release_freed_memory()

    def _end_with_loop(self) -> None:
        self._loop.thread.join()
        os._exit(1)
