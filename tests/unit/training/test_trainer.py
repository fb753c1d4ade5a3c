"""When the trainer works, sleeps and wakes, what it logs, and how it resumes after a stop."""

import random
import threading
import time
import weakref
from dataclasses import replace

import pytest
import torch

from conf.schema import TrainConfig
from datastore.records import Acceptance, Trace
from datastore.registry.model_registry import Registry
from datastore.traces.store import TraceStore
from serving.models.draft.drafter import DrafterSpec
from tests.support.engines import CheckedLLM, ask
from tests.support.servers import wait_for
from tests.support.trainers import LocalEngine, caught_up, running_trainer, store_traces
from tests.support.training import NO_DRAFTS, eagle3_recipe, workers_for
from training import metrics
from training.budget import TrainingBudget
from training.checkpoint import CheckpointManager
from training.metrics import MetricsLogger
from training.recipes.base import build_recipe
from training.recipes.eagle3_folder import write_head
from training.state_store import TrainerStateStore
from training.throttle import StoppedError, Throttle
from training.worker import EMA
from training.worker_group import WorkerGroup


@pytest.fixture
def rng():
    return random.Random(0)


def random_trace(rng, words):
    tokens = [*range(20), *rng.choices(words, k=40)]
    return Trace(f"{rng.getrandbits(64):x}", "default", rng.getrandbits(40), tokens, 30, 0, 0)


def add_request(store, rng, acceptance, finished=None):
    trace = replace(random_trace(rng, range(99)), finished=finished or time.time())
    store.add(trace, acceptance, torch.ones(1))


def served_metrics(registry, run):
    """Return the points of each served curve, as (step, value)."""
    client = registry._client
    return {
        key: sorted((point.step, point.value) for point in client.get_metric_history(run, key))
        for key in client.get_run(run).data.metrics
        if key.startswith("served/")
    }


def test_a_steady_mix_is_no_drift_and_another_kind_of_traffic_is(rng, tmp_path):
    budget = TrainingBudget(TrainerStateStore(tmp_path, "f"), TrainConfig())
    *usual, new = [range(start, start + 200) for start in (0, 300, 600, 900)]
    for _ in range(1500):
        budget.add_trace(random_trace(rng, rng.choice(usual)), 1)
    assert budget.progress.shifts == 0
    assert 0 < budget.drift.score < 3
    for _ in range(32):
        budget.add_trace(random_trace(rng, new), 1)
    assert budget.progress.shifts == 1


def test_a_plateau_outlasts_a_restart_and_ends_when_the_traffic_has_doubled(rng, tmp_path):
    traces = [random_trace(rng, range(99)) for _ in range(20)]
    budget = TrainingBudget(TrainerStateStore(tmp_path, "f"), TrainConfig(patience=1))
    for trace in traces[:10]:
        budget.add_trace(trace, 96)
    budget.record_step()
    budget.progress.owed -= 58.5
    assert budget.has_work(catching_up=True), "the gate is left"
    assert not budget.has_work(catching_up=False)
    budget.record_candidate(promoted=False)
    budget.save()

    restarted = TrainingBudget(TrainerStateStore(tmp_path, "f"), TrainConfig())
    asleep = []
    for trace in traces:
        restarted.add_trace(trace, 96)
        asleep.append(restarted.asleep)
    assert asleep[9:] == [True] * 10 + [False]
    assert restarted.progress.owed == 10 * 6 + 0.5


def test_the_trainer_gives_way_but_keeps_its_share(monkeypatch):
    now = idle_seconds = 0.0

    def sleep(seconds):
        nonlocal now
        now += seconds

    def seconds_for_one_of_work():
        started = now
        sleep(1)
        throttle.wait()
        return now - started

    stop = threading.Event()
    monkeypatch.setattr(stop, "wait", sleep)
    throttle = Throttle(lambda: idle_seconds, 0.2, stop, clock=lambda: now)
    assert seconds_for_one_of_work() == pytest.approx(5)
    idle_seconds = 9.0
    assert seconds_for_one_of_work() == pytest.approx(1)
    stop.set()
    with pytest.raises(StoppedError):
        throttle.wait()


@pytest.mark.long
def test_a_start_goes_through_the_gate_a_plateau_sleeps_and_a_shift_wakes(
    tiny, traced, trained_head, address, rng, tmp_path
):
    write_head(trained_head, tiny, tmp_path)
    config = TrainConfig(learning_rate=0, patience=32, round_steps=32, unroll=1, vocabulary=96)
    engine = LocalEngine()
    shifted = CheckedLLM(tiny, draft=NO_DRAFTS)
    shifted.run(*(ask(rng.choices(range(60, 90), k=12), 8, learn=True) for _ in range(40)))
    store_traces(address, traced.traces[:150])
    with running_trainer(DrafterSpec(tiny, start=tmp_path), address, config, engine) as trainer:
        status = caught_up(trainer)
        start, trained, *_ = status["candidates"]
        assert (start["step"], start["version"], engine.drafter.version) == (0, 1, 1)
        assert trained["candidate_tokens_per_pass"] > 0.95 * trained["champion_tokens_per_pass"]
        assert status["asleep"]
        assert status["steps"] <= 64 < status["steps_owed"]

        store_traces(address, shifted.traces)
        after = caught_up(trainer)
        assert after["shifts"] == 1
        assert after["steps"] > status["steps"]


def test_served_acceptance_is_logged_once_for_each_version(address, rng, monkeypatch):
    store = TraceStore(address)
    registry = Registry(None, address.home, "f")
    logger = MetricsLogger(registry, store, TrainConfig())
    add_request(store, rng, Acceptance(passes=1, tokens=9, drafter_version=1), finished=1.0)
    add_request(store, rng, Acceptance(passes=4, tokens=5))
    add_request(store, rng, Acceptance(passes=1, tokens=4, drafter_version=1))
    add_request(store, rng, Acceptance(passes=3, tokens=6, drafter_version=1))
    add_request(store, rng, Acceptance(drafter_version=2))  # a reply of one token
    with monkeypatch.context() as outage, pytest.raises(ZeroDivisionError):
        outage.setattr(registry, "log", lambda *_: 1 / 0)
        logger.log_served(step=5)
    logger.log_served(step=10)
    logger.log_served(step=15)
    add_request(store, rng, Acceptance(passes=2, tokens=6, drafter_version=1))
    logger.log_served(step=20)
    assert served_metrics(registry, logger.start_run()) == {
        "served/v0/acceptance_length": [(10, 1.25)],
        "served/v0/passes": [(10, 4)],
        "served/v1/acceptance_length": [(10, 2.5), (20, 3)],
        "served/v1/passes": [(10, 4), (20, 2)],
    }


def test_the_trainer_logs_what_is_served_and_trains_on_while_it_cannot(
    tiny, traced, address, rng, monkeypatch, caplog
):
    monkeypatch.setattr(metrics, "SERVED_SECONDS", 0.05)
    config = TrainConfig(min_traces=8, epochs=1, learning_rate=1e-2, vocabulary=96)
    store = TraceStore(address)
    store.stats.append(b'{"format": 2}')
    (unreadable,) = store.stats.read(None, 1)
    store_traces(address, traced.traces[:60])
    with running_trainer(DrafterSpec(tiny), address, config, LocalEngine()) as trainer:
        steps = caught_up(trainer)["steps"]
        wait_for(lambda: "not being logged" in caplog.text, 10, "the warning")
        assert steps >= 8
        assert caplog.text.count("not being logged") == 1

        store.stats.trim(unreadable.cursor)
        add_request(store, rng, Acceptance(passes=2, tokens=5, drafter_version=7))
        registry = Registry(None, address.home, tiny.fingerprint)
        (run,) = registry._client.search_runs([registry._experiment])
        assert "loss" in run.data.metrics
        wait_for(lambda: served_metrics(registry, run.info.run_id), 10, "the served curve")
        ((step, length),) = served_metrics(registry, run.info.run_id)["served/v7/acceptance_length"]
        assert (step, length) == (steps, 2.5)


def test_a_checkpoint_resumes_exactly_but_only_for_its_own_champion(tiny, replay, tmp_path):
    recipe = eagle3_recipe(tiny)
    state_store = TrainerStateStore(tmp_path, "f")
    checkpoints = CheckpointManager(state_store, recipe.config)
    workers = workers_for(recipe, replay)
    for _ in range(4):
        workers.train_step([replay.batch(64)])
    checkpoints.save(workers, champion=3, tenants=["a", "b"])

    state = checkpoints.load(3)
    assert (state.steps, state.tenants) == (4, ["a", "b"])
    resumed = WorkerGroup(recipe)
    resumed.load_state_dict(state.tensors, state.steps)
    for _ in range(4):
        batch = replay.batch(64)
        assert resumed.train_step([batch]) == workers.train_step([batch])
    torch.testing.assert_close(resumed.state_dict()[EMA], workers.state_dict()[EMA], atol=0, rtol=0)

    assert checkpoints.load(2) is None
    assert CheckpointManager(state_store, replace(recipe.config, adapters=2)).load(3) is None
    file = tmp_path / "trainer" / "f.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    assert checkpoints.load(3) is None


def test_a_checkpoint_holds_weights_that_the_loss_never_reached(tiny, replay):
    """Hydra has four depths, and only three are unrolled here."""
    recipe = build_recipe(DrafterSpec(tiny, head="hydra"), TrainConfig(unroll=3), "cpu")
    workers = workers_for(recipe, replay)
    workers.train_step([replay.batch(32)])
    state = workers.state_dict()
    assert {bool(moment.any()) for moment in state["exp_avg"].values()} == {False, True}

    resumed = WorkerGroup(recipe)
    resumed.load_state_dict(state, 1)
    batch = replay.batch(32)
    assert resumed.train_step([batch]) == workers.train_step([batch])


def test_loading_a_state_frees_the_old_weights_at_once(tiny, replay):
    workers = workers_for(eagle3_recipe(tiny), replay)
    workers.train_step([replay.batch(32)])
    old_module = weakref.ref(workers.rank0._engine.module)
    workers.load_state_dict(workers.state_dict(), steps=1)
    assert old_module() is None
