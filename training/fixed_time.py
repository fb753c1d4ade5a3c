"""Trains one candidate for a set time, so that drafters can be compared."""

import time
from collections.abc import Sequence

from torch import Tensor

from conf.schema import GateConfig, TrainConfig
from datastore.records import Trace
from serving.models.draft.drafter import Blueprint, Drafter
from training.data.replay_buffer import Replay
from training.optim.worker_group import Crew
from training.recipes.registry import course_for
from training.release.gate import judge


def train_for(
    seconds: float,
    blueprint: Blueprint,
    config: TrainConfig,
    gate: GateConfig,
    traces: Sequence[tuple[Trace, Tensor]],
    device: str,
) -> Drafter | None:
    """None if the gate declines it, or there is too little to learn from."""
    course = course_for(blueprint, config, device)
    features = {trace.id: rows for trace, rows in traces}
    replay = Replay(course.teacher_on_device, features.get, gate.hold_out)
    if not sum(replay.add(trace) for trace, _ in traces):
        return None
    trained, fixed = course.begin(None, replay)
    fixed, crew = course.revise(fixed, replay), Crew(course)
    crew.begin({"trained": trained, "fixed": fixed})
    while seconds > 0:  # of steps alone: the labels cost every drafter the same
        batch, started = course.batch(fixed, replay, config.batch_tokens), time.monotonic()
        crew.step([batch])
        seconds -= time.monotonic() - started
    weights = course.weights(crew.distiller.average(), fixed)
    candidate, untrained = map(course.replayer, (weights, None))
    verdict = judge(candidate, untrained, replay.held_out_examples(), gate)
    return Drafter.of(weights, blueprint.fingerprint) if verdict.promote else None
