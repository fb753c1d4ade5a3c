"""The real trainer on a thread, beside an engine in this process."""

import threading
from contextlib import contextmanager

from conf.schema import GateConfig
from datastore.traces.store import TraceStore
from training.context import TrainerContext
from training.state_store import TrainerStateStore
from training.trainer import OnlineTrainer


class LocalEngine:
    """An engine with no clients. Without an `llm`, it only notes the drafter that it is given."""

    def __init__(self, llm=None, draft_costs=None):
        self.drafter = None
        self.idle = 30  # seconds: too short for practice
        self._llm = llm
        self._draft_costs = draft_costs

    def serve(self, drafter):
        self.drafter = drafter
        if self._llm:
            self._llm.swap(drafter, drafter.version if drafter else None)

    def drafter_status(self):
        return {"version": None, "asked": 0, "right": 0}

    def tuner_status(self):
        if self._draft_costs:
            return self._llm.core.status()["tuner"] | {"draft_costs": self._draft_costs}
        return None

    def keep_features(self, trace_ids):
        pass

    def run_background(self, requests):
        jobs = self._llm.core.background.replace(requests)
        self._llm.run()
        return [job.result() for job in jobs]

    def idle_seconds(self):
        return self.idle


@contextmanager
def running_trainer(drafter_spec, address, config, engine, **context):
    state_store = TrainerStateStore(address.home, drafter_spec.fingerprint)
    trainer = OnlineTrainer(
        drafter_spec,
        address=address,
        mlflow_uri=None,
        config=config,
        gate=GateConfig(hold_out=0.15),
        engine=engine,
        context=TrainerContext(state_store, **context),
    )
    thread = threading.Thread(target=trainer.run)
    thread.start()
    try:
        yield trainer
    finally:
        trainer.stop()
        thread.join()


def store_traces(address, traces):
    store = TraceStore(address)
    for trace, acceptance, features in traces:
        store.add(trace, acceptance, features)


def caught_up(trainer):
    trainer.catch_up()
    status = trainer.status()
    assert status["error"] is None
    return status
