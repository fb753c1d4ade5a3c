"""The real trainer and gate in this process, with no server."""

import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from conf.errors import UserError
from conf.schema import Config
from datastore.records import Acceptance
from datastore.traces.store import StoreAddress, TraceStore
from serving.core.outputs import BackgroundOutput
from serving.core.request import Request
from serving.core.status import DrafterStatus, TrainingStatus, TunerStatus
from serving.models.draft.drafter import DrafterSpec, DrafterWeights
from training.context import TrainerContext
from training.data.example import Example
from training.state_store import TrainerStateStore
from training.trainer import OnlineTrainer


class IdleEngine:
    """Stands in for an engine that has no requests, so that the trainer never gives way."""

    def __init__(self) -> None:
        self.drafter: DrafterWeights | None = None

    def serve(self, drafter: DrafterWeights | None) -> None:
        self.drafter = drafter

    def drafter_status(self) -> DrafterStatus:
        return {"version": None, "asked": 0, "right": 0}

    def tuner_status(self) -> TunerStatus | None:
        return None

    def run_background(self, requests: list[Request]) -> list[BackgroundOutput | None] | None:
        return [None] * len(requests)

    def keep_features(self, trace_ids: list[str]) -> None:
        pass

    def idle_seconds(self) -> float:
        return 30  # too short for practice


class OfflineTrainer:
    """Made by `offline_trainer`."""

    def __init__(self, trainer: OnlineTrainer, store: TraceStore, engine: IdleEngine) -> None:
        self._trainer = trainer
        self._store = store
        self._engine = engine

    @property
    def drafter(self) -> DrafterWeights | None:
        """The last one that the gate promoted."""
        return self._engine.drafter

    def train_on(self, examples: Iterable[Example]) -> TrainingStatus:
        """Store the examples, wait for all the training that they earn, and return the status."""
        for example in examples:
            self._store.add(example.trace, Acceptance(), example.features)
        self._trainer.catch_up()
        status = self._trainer.status()
        if status["error"]:
            raise UserError(f"training failed: {status['error']}")
        return status


@contextmanager
def offline_trainer(drafter_spec: DrafterSpec, config: Config) -> Iterator[OfflineTrainer]:
    """Run a trainer on a thread, in a throwaway home."""
    with tempfile.TemporaryDirectory(prefix="draftloop-bench-") as folder:
        home = Path(folder)
        address = StoreAddress(home, None, drafter_spec.target.fingerprint, config.store)
        store = TraceStore(address)
        engine = IdleEngine()
        trainer = OnlineTrainer(
            drafter_spec,
            address=address,
            mlflow_uri=None,
            config=config.train,
            gate=config.gate,
            engine=engine,
            context=TrainerContext(
                TrainerStateStore(home, drafter_spec.fingerprint), draft=config.draft
            ),
        )
        thread = threading.Thread(target=trainer.run)
        thread.start()
        try:
            yield OfflineTrainer(trainer, store, engine)
        finally:
            trainer.stop()
            thread.join()
