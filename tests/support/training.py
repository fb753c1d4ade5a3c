"""Traffic that a head for the tiny model can learn, and short ways to train one on it."""

import random
import shutil
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from conf.schema import DraftConfig, TrainConfig
from datastore.registry.model_registry import Registry
from serving.models.draft.drafter import DrafterSpec
from serving.models.target_head import TargetHead
from tests.support.engines import ask
from training.data.replay_buffer import FeaturesInMemory, ReplayBuffer
from training.recipes.base import cast_floats
from training.recipes.draft_model import TranslatedExample
from training.recipes.eagle3 import Eagle3Recipe
from training.worker import FROZEN, TRAINABLE
from training.worker_group import WorkerGroup

HEAD_ONLY = DraftConfig(("head",), tune=False)
NO_DRAFTS = DraftConfig(())


def traffic(count, seed, **options):
    rng = random.Random(seed)
    return [ask(rng.choices(range(4), k=5), 24, seed=i, **options) for i in range(count)]


def numbered(requests):
    """Number the conversations from 0, so that the hold-out does not depend on earlier tests."""
    return [replace(request, conversation=i) for i, request in enumerate(requests)]


def replay_of(llm, hold_out):
    """Return a buffer of the engine's traces, and the dict from which it reads their features."""
    features_by_id = {trace.id: features for trace, _, features in llm.traces}
    replay = ReplayBuffer(TargetHead(llm.checkpoint), FeaturesInMemory(features_by_id), hold_out)
    for trace, _, _ in llm.traces:
        replay.add(trace)
    return replay, features_by_id


def eagle3_recipe(checkpoint, **settings):
    config = TrainConfig(**{"learning_rate": 1e-2, "vocabulary": 96, **settings})
    return Eagle3Recipe(DrafterSpec(checkpoint), config)


def workers_for(recipe, replay, start=None):
    trainable, frozen = recipe.init_tensors(start, replay)
    workers = WorkerGroup(recipe)
    workers.load_state_dict({TRAINABLE: trainable, FROZEN: recipe.refresh_frozen(frozen, replay)})
    return workers


def distil(recipe, replay, steps, start=None):
    """Train for some steps, and return the candidate's weights."""
    workers = workers_for(recipe, replay, start)
    for _ in range(steps):
        workers.train_step([recipe.batch(workers.rank0.frozen, replay, 128)])
    return workers.rank0.candidate()


def with_empty_registry(home):
    """Copy an empty MLflow database into a home, as making its tables anew takes seconds."""
    return Path(shutil.copytree(_empty_registry().name, home, dirs_exist_ok=True))


@cache
def _empty_registry():
    folder = tempfile.TemporaryDirectory()
    Registry(None, Path(folder.name), "none").aliases()
    return folder


def float32_logits(recipe, weights, pieces):
    """Run a small model's recipe without its mixed precision."""
    recipe._base_tensor = lambda name: recipe._small.tensor(name).float()
    text = TranslatedExample(inputs=pieces, targets=pieces, pieces_per_token=[])
    return recipe._forward(cast_floats(weights, torch.float32), [text])[0]
