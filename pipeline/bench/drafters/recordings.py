"""A target's greedy traces of a request log, made once, and a trainer to learn from them."""

import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

from conf.schema import DraftConfig, StoreConfig
from datastore.records import Acceptance
from datastore.traces.store import StoreAddress, TraceStore
from pipeline.bench.model import bodies
from tests.support.engines import CheckedLLM
from training.context import TrainerContext
from training.data.replay_buffer import Example
from training.state_store import TrainerStateStore
from training.trainer import OnlineTrainer


def recorded(subject, cache, file, count):
    """The first `count` to finish, as examples. Those that `cache` lacks are generated."""
    folder = Path(cache, subject.checkpoint.fingerprint, Path(file).stem)
    folder.mkdir(parents=True, exist_ok=True)
    store = TraceStore(StoreAddress(folder, None, subject.checkpoint.fingerprint, StoreConfig()))
    if missing := bodies(file, count)[store.traces.size()[0] :]:
        llm = CheckedLLM(
            subject.checkpoint, draft=DraftConfig(()), on=subject.target, cache_tokens=8192
        )
        llm.run(*(subject.request(body | {"temperature": 0}) for body in missing))
        for trace in llm.traces:
            store.add(*trace)
    return [Example.of(trace, store.features.get(trace.id)) for _, trace in store.read(None, count)]


class Offline:
    """The real learner and gate, beside an engine that is always idle."""

    def __init__(self, drafter_spec, config, home):
        address = StoreAddress(home, None, drafter_spec.target.fingerprint, config.store)
        self.store, self.drafter = TraceStore(address), None
        post = TrainerContext(TrainerStateStore(home, drafter_spec.fingerprint))
        self.trainer = OnlineTrainer(
            drafter_spec,
            address=address,
            mlflow_uri=None,
            config=config.train,
            gate=config.gate,
            engine=self,
            context=post,
        )

    def serve(self, drafter):
        self.drafter = drafter

    def drafter_status(self):
        return {"version": None, "asked": 0, "right": 0}

    def idle_seconds(self):
        return 60

    def teach(self, examples):
        for example in examples:
            self.store.add(example.trace, Acceptance(), example.features)
        self.trainer.catch_up()
        status = self.trainer.status()
        assert not status["error"], status["error"]
        return status


@contextmanager
def offline(drafter_spec, config):
    with tempfile.TemporaryDirectory() as home:
        trainer = Offline(drafter_spec, config, Path(home))
        (thread := threading.Thread(target=trainer.trainer.run)).start()
        try:
            yield trainer
        finally:
            trainer.trainer.stop()
            thread.join()
