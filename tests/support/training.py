"""Traffic that a head for the tiny model can learn."""

import random

from conf.schema import DraftConfig, TrainConfig
from serving.models.draft.drafter import DrafterSpec
from serving.models.target_head import TargetHead
from tests.support.engines import ask
from training.data.replay_buffer import ReplayBuffer
from training.recipes.eagle3 import Eagle3Recipe
from training.worker_group import WorkerGroup

HEAD_ONLY = DraftConfig(("head",), tune=False)


def traffic(count, seed, **options):
    rng = random.Random(seed)
    return [ask(rng.choices(range(4), k=5), 24, seed=i, **options) for i in range(count)]


def replay_of(llm, hold_out):
    features = {trace.id: rows for trace, _, rows in llm.traces}
    replay = ReplayBuffer(TargetHead(llm.checkpoint), features.get, hold_out)
    for trace, _, _ in llm.traces:
        replay.add(trace)
    return replay, features


def workers_for(recipe, replay, start=None):
    trained, fixed = recipe.init_tensors(start, replay)
    (workers := WorkerGroup(recipe)).load_state_dict(
        {"trained": trained, "fixed": recipe.refresh_frozen(fixed, replay)}
    )
    return workers


def distil(recipe, replay, steps, start=None):
    workers = workers_for(recipe, replay, start)
    for _ in range(steps):
        workers.train_step([recipe.batch(workers.rank0.frozen, replay, 128)])
    return workers.rank0.candidate()


def eagle3_recipe(checkpoint, **settings):
    config = TrainConfig(**{"learning_rate": 1e-2, "vocabulary": 96, **settings})
    return Eagle3Recipe(DrafterSpec(checkpoint), config)
