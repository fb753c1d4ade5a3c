"""Traffic that a head for the tiny model can learn."""

import random

from conf.schema import DraftConfig
from tests.engines import ask
from training.replay import Replay
from training.teacher import Teacher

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
