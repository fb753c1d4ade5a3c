import copy
import pickle
import subprocess
import sys

import pytest
import torch

from tests.support.engines import Bench
from tests.support.servers import environment
from tests.support.training import crew_for, head_course, replay_of, traffic


@pytest.mark.long
def test_two_workers_reach_the_loss_of_one_under_every_zero_stage(tiny, tmp_path):
    """From one worker's checkpoint, and with batches of unequal size."""
    (bench := Bench(tiny)).run(*traffic(40, 0, learn=True))
    course, replay = head_course(tiny, learning_rate=3e-3), replay_of(bench, 0)[0]
    crew, pairs = (
        crew_for(course, replay),
        [(replay.batch(60), replay.batch(20)) for _ in range(30)],
    )
    crew.step([replay.batch(50)])
    task = course.blueprint, course.config, copy.deepcopy(crew.state()), 1, pairs
    (file := tmp_path / "task").write_bytes(pickle.dumps(task))
    subprocess.run(
        [sys.executable, "-m", "tests.support.two_workers", file], env=environment(), check=True
    )
    alone = [crew.step([first + second]) for first, second in pairs]
    assert alone[-1] < 0.9 * alone[0]
    rounding = 0.02 if torch.cpu._is_avx512_bf16_supported() else 1e-4
    for losses, state in pickle.loads(file.read_bytes()):
        assert losses == pytest.approx(alone, rel=rounding)
        for part in ("average", "exp_avg_sq"):
            for name, tensor in crew.state()[part].items():
                assert (state[part][name] - tensor).norm() < 10 * rounding * tensor.norm()
