import pytest

from tests.engines import Bench
from tests.training.lessons import HEAD_ONLY, replay_of, traffic
from training.distiller import Distiller
from training.student import Student, fresh_head, tap_scale
from training.teacher import Teacher


@pytest.fixture(scope="session")
def trained(tiny):
    bench, teacher = Bench(tiny, draft=HEAD_ONLY), Teacher(tiny)
    bench.run(*traffic(300, 0, learn=True))
    replay, _ = replay_of(bench, 0.15)
    scale = tap_scale(replay.batch(500), tiny.spec.width)
    student = Student(teacher, fresh_head(teacher, scale), scale, 3)
    student.set_vocabulary(replay.vocabulary(96))
    distiller = Distiller(student, 1e-2)
    untrained = distiller.candidate()
    for _ in range(250):
        distiller.step(replay.batch(128))
    return bench, replay, untrained, distiller.candidate()
