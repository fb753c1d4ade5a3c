"""The process that holds the target model, or its first rank."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import NamedTuple

from ray.util.placement_group import PlacementGroup
from tokenizers import Tokenizer
from torch import Tensor

from actors.cluster.resources import ResourcePlan
from actors.engine.channel import EngineEnd, receipt_for
from actors.engine.state_saver import EngineState, StateSaver
from actors.engine.tensor_parallel import start_ranks
from conf import logs
from conf.errors import summary
from conf.schema import DraftConfig, EngineConfig
from datastore.home import Home
from datastore.records import Acceptance, Trace
from datastore.traces.feature_ring import FeatureRing
from datastore.traces.store import StoreAddress, TraceStore
from datastore.traces.writer import TraceWriter
from serving.core.outputs import BackgroundOutput, RequestOutput
from serving.core.request import Request
from serving.core.status import EngineReport, EngineStatus, StorageStatus
from serving.engine import external
from serving.engine.builder import build_engine
from serving.engine.core import EngineCore
from serving.engine.loop import EngineLoop
from serving.engine.replicas.delta import MAX_REPLIES, ReplicaDelta
from serving.kv_cache.workspace import trainer_bytes
from serving.models.causal_lm import CausalLM
from serving.models.draft.drafter import DrafterSpec, DrafterWeights
from serving.models.external.checkpoint import ExternalCheckpoint
from serving.ops.memory import release_freed_memory
from serving.sampling.grammar import GrammarCompiler
from serving.spec_decode.context import Corpus

log = logging.getLogger(__name__)

EXPIRY_SECONDS = 30  # between two sweeps of the indexes for replies past their retention
BACKGROUND_SECONDS = 2
FLUSH_SECONDS = 5
ERASE_SECONDS = 300
GRAMMAR_THREADS = 8


@dataclass(frozen=True)
class EngineSetup:
    """All that a new process needs to build an engine."""

    drafter_spec: DrafterSpec
    tokenizer: str  # serialised
    eos: tuple[int, ...]
    int8: bool
    config: EngineConfig
    draft: DraftConfig
    corpora: Sequence[Corpus]
    resources: ResourcePlan
    store_address: StoreAddress
    home: Home | None  # None for a replica: the coordinator saves its state and prunes the stores
    features: str = "auto"  # the config key, for a target that the engine does not run itself


class _Progress(NamedTuple):
    """Counts that change whenever the engine's state may have."""

    generated_tokens: int
    indexed_tokens: int


def _trainer_bytes(setup: EngineSetup) -> int:
    """Estimate what a trainer takes of the engine's GPU, if it may be placed there."""
    if setup.resources.own_trainer or "GPU" not in setup.resources.trainer:
        return 0
    small = setup.drafter_spec.small or setup.drafter_spec.sibling
    return trainer_bytes(setup.drafter_spec.target.spec, small.spec if small else None)


class EngineActor:
    """Runs an engine on its own thread, and follows `EngineControl`.

    Ray may replace the process under the same handle. The client then calls `start` again, and
    calls that arrive meanwhile wait for it.
    """

    def __init__(self) -> None:
        logs.configure_actor()
        self._started = threading.Event()
        self._swap_lock = threading.Lock()
        self._saver: StateSaver | None = None
        self._saved_progress = _Progress(0, 0)
        self._unshared_traces: deque[Trace] = deque(maxlen=0)  # only a replica keeps any
        self._own_features: FeatureRing | None = None  # a single engine's are in the home

    def start(self, setup: EngineSetup, group: PlacementGroup, channel_path: str) -> float:
        """Load the model, and serve the requests that come by the Unix socket at `channel_path`.

        Return the seconds that the longest pass would take.
        """
        self._retention = setup.store_address.config.seconds
        address = setup.store_address
        if not setup.home:
            self._own_features = FeatureRing(address.feature_bytes)
            address = replace(address, features=self._own_features)
        self._writer = TraceWriter(TraceStore(address), expires=setup.home is not None)
        vocab_size = setup.drafter_spec.target.spec.vocab_size
        grammars = GrammarCompiler(setup.tokenizer, vocab_size, setup.eos)
        grammars.warm_up()
        self._core = self._build_engine(setup, group, grammars)
        if setup.home:
            self._core.restore(setup.home.read_engine_state() or {})
            self._saved_progress = self._progress()
            self._saver = StateSaver(setup.home, self.state)
        else:
            self._unshared_traces = deque(maxlen=MAX_REPLIES)
            self._core.table.keep_unshared()
        release_freed_memory()
        self._channel = EngineEnd(channel_path)
        self._loop = EngineLoop(self._core.engine, self._channel.send)
        threading.Thread(target=self._receive_requests, name="requests", daemon=True).start()
        threading.Thread(target=self._expire_periodically, name="expiry", daemon=True).start()
        threading.Thread(target=self._exit_with_loop, name="loop-watcher", daemon=True).start()
        if self._core.staged:
            self._swap_lock.acquire()  # until they are loaded
            threading.Thread(target=self._load_staged, name="drafter", daemon=True).start()
        self._started.set()
        return self._core.engine.longest_pass_seconds()

    def abort(self, request_ids: list[str]) -> None:
        def abort_all() -> None:
            for request_id in request_ids:
                self._core.engine.abort(request_id)

        if self._started.is_set():
            self._loop.between_steps(abort_all)

    def pid(self) -> int:
        return os.getpid()

    def idle_seconds(self) -> float:
        self._started.wait()
        return self._loop.idle_seconds()

    def swap(self, drafter: DrafterWeights | None) -> int | None:
        """Draft with this version from now on, and return its number."""
        self._started.wait()
        version = drafter.version if drafter else None
        with self._swap_lock:
            if version != self._core.trained.version:  # a restarted trainer sends the same again
                proposer = self._core.proposer_for(drafter)
                prepared = proposer.prepare(drafter)
                self._loop.between_steps(lambda: self._core.swap(prepared, version, proposer))
        return version

    def run_background(self, requests: list[Request]) -> list[BackgroundOutput | None] | None:
        """Run the trainer's requests in place of any earlier ones, when clients leave time.

        Return None if they take more than a moment. The same call then waits for them again.
        """
        self._started.wait()
        jobs = self._loop.between_steps(lambda: self._core.background.replace(requests))
        if wait(jobs, BACKGROUND_SECONDS).not_done:
            return None
        self._loop.between_steps(lambda: self._core.background.replace([]))
        return [job.result() for job in jobs]

    def list_features(self) -> list[str]:
        """Return the ids of the traces whose features this replica holds."""
        return self._own_features.trace_ids() if self._own_features else []

    def read_features(self, trace_id: str) -> Tensor | None:
        return self._own_features.get(trace_id) if self._own_features else None

    def status(self) -> EngineStatus:
        self._started.wait()
        return self._loop.between_steps(self._core.status)

    def report(self) -> EngineReport:
        return EngineReport(self.status())

    def storage_status(self, timeout: float) -> StorageStatus:
        self._started.wait()
        save_error = self._saver.error if self._saver else None
        return StorageStatus(self._writer.status(timeout), save_error)

    def save(self) -> None:
        self._started.wait()
        self._writer.flush(FLUSH_SECONDS)
        if self._saver:
            self._saver.save()

    def state(self, force: bool) -> EngineState | None:
        """Return the state to save. Unless forced, return None if it is as it was last time."""

        self._started.wait()
        progress = self._loop.between_steps(self._progress)
        if progress == self._saved_progress and not force:
            return None
        self._saved_progress = progress
        state: EngineState = {}
        pieces = self._core.fill_state(state)
        while self._loop.between_steps(lambda: next(pieces, None)):
            pass
        return state

    def restore(self, state: EngineState) -> None:
        self._loop.between_steps(lambda: self._core.restore(state))

    def exchange_deltas(self, others: list[ReplicaDelta], num_replicas: int) -> ReplicaDelta:
        """Apply what the other replicas have learned, and return what this one has."""

        def exchange() -> ReplicaDelta:
            for delta in others:
                self._core.apply_delta(delta)
            replies = list(self._unshared_traces)
            self._unshared_traces.clear()
            return self._core.take_delta(replies)

        self._writer.rate_limit.replicas = num_replicas
        return self._loop.between_steps(exchange)

    def erase(self, tenants: list[str]) -> None:
        def erase_all() -> None:
            for tenant in tenants:
                self._core.erase(tenant)
            self._unshared_traces.clear()

        self.swap(None)
        self._loop.between_steps(erase_all)
        if self._saver:
            traces_erased = self._writer.erase(tenants)
            self._saver.save_or_raise()
            traces_erased.result(ERASE_SECONDS)
        elif not self._writer.flush(ERASE_SECONDS):  # the coordinator then erases the store
            raise TimeoutError("a replica's traces are still waiting to be written")
        if self._own_features:  # everyone's, as they can be computed again
            self._own_features.keep_only([])

    def _build_engine(
        self, setup: EngineSetup, group: PlacementGroup, grammars: GrammarCompiler
    ) -> EngineCore:
        checkpoint = setup.drafter_spec.target
        executor = start_ranks(setup.config, checkpoint.spec.head_dim, setup.resources, group)
        config, draft, costs = setup.config, setup.draft, None
        target: CausalLM
        if isinstance(checkpoint, ExternalCheckpoint):
            target = external.external_target(checkpoint, executor.backend, setup.features)
            config, draft = external.without_drafts(config, draft)
            costs = external.assumed_costs()
        else:
            target = executor.build(CausalLM, checkpoint, executor.backend, setup.int8, executor)
        return build_engine(
            target,
            config,
            draft,
            costs=costs,
            drafter_spec=setup.drafter_spec,
            decode=Tokenizer.from_str(setup.tokenizer).decode,
            on_trace=self._on_trace,
            grammars=grammars,
            retention=self._retention,
            corpora=setup.corpora,
            load_staged=False,
            trainer_bytes=_trainer_bytes(setup),
        )

    def _load_staged(self) -> None:
        """Load the untrained sibling and the target's copy, while requests are being served."""
        speculator = self._core.engine.speculator
        for proposer in self._core.staged:
            name, started_at = proposer.name, time.monotonic()
            try:
                self._loop.between_steps(proposer.load())
                self._loop.between_steps(speculator.warm_up)
                log.info("Loaded the proposer %r in %.1f s", name, time.monotonic() - started_at)
            except Exception as error:
                log.exception("The proposer %r cannot be loaded", name)
                speculator.set_aside[name] = f"{name} failed: {summary(error)}"
        self._swap_lock.release()
        release_freed_memory()

    def _receive_requests(self) -> None:
        """Queue each call's requests. A grammar may be slow to compile, so none waits for one."""
        with ThreadPoolExecutor(GRAMMAR_THREADS, "grammar") as compilers:
            for requests in self._channel.requests():
                if any(request.sampling.grammar for request in requests):
                    compilers.submit(self._queue, requests)
                else:
                    self._queue(requests)

    def _queue(self, requests: list[Request]) -> None:
        """Have the engine's thread add the requests and send their receipts, or else fail them."""
        engine = self._core.engine
        try:
            seqs = [engine.prepare(request) for request in requests]
            answers = [receipt_for(request) for request in requests]
        except Exception as error:
            seqs = []
            reason = summary(error)
            answers = [RequestOutput(each.id, finish="error", error=reason) for each in requests]

        def add_all() -> None:
            for seq in seqs:
                engine.add(seq)
            self._channel.send(answers)

        self._loop.submit(add_all)

    def _on_trace(self, trace: Trace, acceptance: Acceptance, features: Tensor) -> None:
        if self._writer.offer(trace, acceptance, features):
            self._unshared_traces.append(trace)

    def _progress(self) -> _Progress:
        return _Progress(self._core.engine.counts["generated_tokens"], self._core.history.tokens)

    def _expire_periodically(self) -> None:
        while True:
            self._loop.between_steps(lambda: self._core.expire(time.time() - self._retention))
            if self._own_features:
                self._own_features.expire(time.time() - self._retention)
            time.sleep(EXPIRY_SECONDS)
            release_freed_memory()

    def _exit_with_loop(self) -> None:
        """End the process if the loop gives up, so that a new one takes over."""
        self._loop.thread.join()
        os._exit(1)
