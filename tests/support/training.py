"""Traffic that a head for the tiny model can learn."""

import random

from conf.schema import DraftConfig, TrainConfig
from serving.models.draft.drafter import Blueprint
from serving.models.target_head import Teacher
from tests.support.engines import ask
from training.data.replay_buffer import Replay
from training.optim.worker_group import Crew
from training.recipes.eagle3 import HeadCourse

HEAD_ONLY = DraftConfig(("head",), tune=False)


def traffic(count, seed, **options):
    chance = random.Random(seed)
    return [ask(chance.choices(range(4), k=5), 24, seed=i, **options) for i in range(count)]


def replay_of(bench, hold_out):
    features = {trace.id: rows for trace, _, rows in bench.traces}
    replay = Replay(Teacher(bench.checkpoint), features.get, hold_out)
    for trace, _, _ in bench.traces:
        replay.add(trace)
    return replay, features


def crew_for(course, replay, start=None):
    trained, fixed = course.begin(start, replay)
    (crew := Crew(course)).begin({"trained": trained, "fixed": course.revise(fixed, replay)})
    return crew


def distil(course, replay, steps, start=None):
    crew = crew_for(course, replay, start)
    for _ in range(steps):
        crew.step([course.batch(crew.distiller.fixed, replay, 128)])
    return course.weights(crew.distiller.average(), crew.distiller.fixed)


def head_course(checkpoint, **settings):
    config = TrainConfig(**{"learning_rate": 1e-2, "vocabulary": 96, **settings})
    return HeadCourse(Blueprint(checkpoint), config)
