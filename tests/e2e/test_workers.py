import copy
import pickle
import subprocess
import sys

import pytest
import torch

from tests.support.engines import CheckedLLM
from tests.support.servers import environment
from tests.support.training import eagle3_recipe, replay_of, traffic, workers_for


@pytest.mark.long
def test_two_workers_reach_the_loss_of_one_under_every_zero_stage(tiny, tmp_path):
    """From one worker's checkpoint, and with batches of unequal size."""
    (llm := CheckedLLM(tiny)).run(*traffic(40, 0, learn=True))
    recipe, replay = eagle3_recipe(tiny, learning_rate=3e-3), replay_of(llm, 0)[0]
    workers, pairs = (
        workers_for(recipe, replay),
        [(replay.batch(60), replay.batch(20)) for _ in range(30)],
    )
    workers.train_step([replay.batch(50)])
    task = recipe.drafter_spec, recipe.config, copy.deepcopy(workers.state_dict()), 1, pairs
    (file := tmp_path / "task").write_bytes(pickle.dumps(task))
    subprocess.run(
        [sys.executable, "-m", "tests.support.two_workers", file], env=environment(), check=True
    )
    alone = [workers.train_step([first + second]) for first, second in pairs]
    assert alone[-1] < 0.9 * alone[0]
    rounding = 0.02 if torch.cpu._is_avx512_bf16_supported() else 1e-4
    for losses, state in pickle.loads(file.read_bytes()):
        assert losses == pytest.approx(alone, rel=rounding)
        for part in ("average", "exp_avg_sq"):
            for name, tensor in workers.state_dict()[part].items():
                assert (state[part][name] - tensor).norm() < 10 * rounding * tensor.norm()
