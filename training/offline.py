"""Trains one candidate for a set time, so that drafters can be compared."""

import time
from collections.abc import Sequence

from torch import Tensor

from conf.schema import GateConfig, TrainConfig
from datastore.records import Trace
from serving.models.draft.drafter import DrafterSpec, DrafterWeights
from training.data.replay_buffer import ReplayBuffer
from training.recipes.base import build_recipe
from training.release.gate import judge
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
    """None if the gate declines it, or there is too little to learn from."""
    recipe = build_recipe(drafter_spec, config, device)
    features = {trace.id: rows for trace, rows in traces}
    replay = ReplayBuffer(recipe.target_head_on_device, features.get, gate.hold_out)
    if not sum(replay.add(trace) for trace, _ in traces):
        return None
    trained, fixed = recipe.init_tensors(None, replay)
    fixed, workers = recipe.refresh_frozen(fixed, replay), WorkerGroup(recipe)
    workers.load_state_dict({"trained": trained, "fixed": fixed})
    while seconds > 0:  # of steps alone: the labels cost every drafter the same
        batch, started = recipe.batch(fixed, replay, config.batch_tokens), time.monotonic()
        workers.train_step([batch])
        seconds -= time.monotonic() - started
    weights = workers.rank0.candidate()
    candidate, untrained = map(recipe.evaluator, (weights, None))
    verdict = judge(candidate, untrained, replay.held_out_examples(), gate)
    return DrafterWeights.of(weights, drafter_spec.fingerprint) if verdict.promote else None
