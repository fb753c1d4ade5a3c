"""When the trainer works, sleeps and wakes, and how it goes on after being stopped."""

import random
import weakref
from dataclasses import replace

import torch

from conf.schema import Config, GateConfig, TrainConfig
from datastore.records import Trace
from pipeline.bench.drafters.offline_trainer import offline_trainer
from serving.models.draft.drafter import DrafterSpec
from tests.support.engines import CheckedLLM, ask
from tests.support.training import eagle3_recipe, workers_for
from training.budget import TrainingBudget
from training.checkpoint import CheckpointManager
from training.data.replay_buffer import Example
from training.recipes.eagle3_folder import write_head
from training.state_store import TrainerStateStore
from training.worker_group import WorkerGroup

CHANCE = random.Random(0)


def trace(words):
    tokens = [*range(20), *CHANCE.choices(words, k=40)]
    return Trace(f"{CHANCE.random()}", "default", CHANCE.getrandbits(40), tokens, 30, 0, 0)


def examples(llm):
    return [Example.of(trace, features) for trace, _, features in llm.traces]


def test_a_steady_mix_is_no_drift_and_another_kind_of_traffic_is(tmp_path):
    budget, kinds = (
        TrainingBudget(TrainerStateStore(tmp_path, "f"), TrainConfig()),
        [range(k, k + 200) for k in (0, 300, 600, 900)],
    )
    for _ in range(1500):
        budget.add(trace(CHANCE.choice(kinds[:3])), 1)
    assert budget.progress.shifts == 0 and 0 < budget.drift.score < 3
    for _ in range(32):
        budget.add(trace(kinds[3]), 1)
    assert budget.progress.shifts == 1


def test_a_plateau_outlasts_a_restart_and_ends_when_the_traffic_has_doubled(tmp_path):
    first, traces = (
        TrainingBudget(TrainerStateStore(tmp_path, "f"), TrainConfig(patience=1)),
        [trace(range(99)) for _ in range(20)],
    )
    for each in traces[:10]:
        first.add(each, 96)
    first.stepped()
    first.progress.owed -= 58.5
    assert first.has_work(hurry=True) and not first.has_work(hurry=False), "only the gate is left"
    first.judged(promoted=False)
    first.save()
    second, asleep = TrainingBudget(TrainerStateStore(tmp_path, "f"), TrainConfig()), []
    for each in traces:
        second.add(each, 96)
        asleep.append(second.asleep)
    assert asleep[9:] == [True] * 10 + [False] and second.progress.owed == 10 * 6 + 0.5


def test_a_start_goes_through_the_gate_a_plateau_sleeps_and_a_shift_wakes(tiny, trained, tmp_path):
    write_head(trained[3], tiny, tmp_path)
    config = Config(
        train=TrainConfig(learning_rate=0, patience=32, vocabulary=96), gate=GateConfig(0.15)
    )
    other = CheckedLLM(tiny)
    other.run(*(ask(CHANCE.choices(range(60, 90), k=12), 8, learn=True) for _ in range(40)))
    with offline_trainer(DrafterSpec(tiny, start=tmp_path), config) as trainer:
        status = trainer.train_on(examples(trained[0])[:300])
        start, *others = status["candidates"]
        assert (start["step"], start["version"], trainer.drafter.version) == (0, 1, 1)
        assert others[0]["candidate_tokens_per_pass"] > 0.95 * others[0]["champion_tokens_per_pass"]
        assert status["asleep"] and status["steps"] <= 64 < status["steps_owed"]
        after = trainer.train_on(examples(other))
        assert after["shifts"] == 1 and after["steps"] > status["steps"]


def test_a_checkpoint_goes_on_exactly_but_only_for_its_own_champion(tiny, served, tmp_path):
    recipe, replay = eagle3_recipe(tiny), served[1]
    batches, workers = [replay.batch(64) for _ in range(8)], workers_for(recipe, replay)
    for batch in batches[:4]:
        workers.train_step([batch])
    (checkpoints := CheckpointManager(TrainerStateStore(tmp_path, "f"), recipe.config)).save(
        workers.state_dict, 4, champion=3, tenants="ab"
    )
    state, steps, tenants = checkpoints.load(3)
    (resumed := WorkerGroup(recipe)).load_state_dict(state, steps)
    assert tenants == ["a", "b"]
    assert [resumed.train_step([b]) for b in batches[4:]] == [
        workers.train_step([b]) for b in batches[4:]
    ]
    torch.testing.assert_close(resumed.rank0._ema, workers.rank0._ema, atol=0, rtol=0)
    assert checkpoints.load(2) is None
    assert (
        CheckpointManager(
            TrainerStateStore(tmp_path, "f"), replace(recipe.config, adapters=2)
        ).load(3)
        is None
    )
    (file := tmp_path / "trainer" / "f.safetensors").write_bytes(file.read_bytes()[:-9])
    assert checkpoints.load(3) is None


def test_starting_afresh_frees_the_old_student_at_once(tiny, served):
    workers = workers_for(eagle3_recipe(tiny), served[1])
    workers.train_step([served[1].batch(32)])
    old, state = weakref.ref(workers.rank0._engine.module), workers.state_dict()
    workers.load_state_dict(state, 1)
    assert old() is None
