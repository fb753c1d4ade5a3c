"""Trains one candidate on given traces for a set time, so that kinds of drafter can be compared."""

import time
from collections.abc import Sequence

from torch import Tensor

from conf.schema import GateConfig, TrainConfig
from datastore.records import Trace
from serving.models.draft.drafter import DrafterSpec, DrafterWeights
from training import evaluation
from training.data.replay_buffer import FeaturesInMemory, ReplayBuffer
from training.recipes.base import build_recipe
from training.release.gate import compare
from training.worker import FROZEN, TRAINABLE
from training.worker_group import WorkerGroup


def train_offline(
    seconds: float,
    drafter_spec: DrafterSpec,
    *,
    config: TrainConfig,
    gate: GateConfig,
    traces: Sequence[tuple[Trace, Tensor]],
    device: str,
) -> DrafterWeights | None:
    """Train a drafter on traces and their features, for this many seconds of steps.

    Return None if there is nothing to learn from, or the gate declines the result.
    """
    drafter_spec = drafter_spec.kinds[0]
    recipe = build_recipe(drafter_spec, config, device)
    features_by_id = {trace.id: features for trace, features in traces}
    replay = ReplayBuffer(
        recipe.target_head_on_device, FeaturesInMemory(features_by_id), gate.hold_out
    )
    for trace, _ in traces:
        replay.add(trace)
    if not replay.training:
        return None

    trainable, frozen = recipe.init_tensors(None, replay)
    frozen = recipe.refresh_frozen(frozen, replay)
    workers = WorkerGroup(recipe)
    workers.load_state_dict({TRAINABLE: trainable, FROZEN: frozen})
    while seconds > 0:
        batch = recipe.batch(frozen, replay, recipe.config.batch_tokens)
        started = time.monotonic()  # after the labels, which cost every drafter the same
        workers.train_step([batch])
        seconds -= time.monotonic() - started

    candidate = workers.rank0.candidate()
    eval_set = replay.held_out_examples()
    results = evaluation.replay([recipe.evaluator(candidate), recipe.evaluator(None)], eval_set)
    trained, untrained = map(evaluation.acceptance_lengths, results)
    if not compare(trained, untrained, gate).passed:
        return None
    return DrafterWeights.of(candidate, drafter_spec.fingerprint)
