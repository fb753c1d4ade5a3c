"""Data-parallel training on Ray actors, with one worker's result as the reference."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch

from tests.support.engines import CheckedLLM
from tests.support.servers import environment
from tests.support.training import eagle3_recipe, replay_of, traffic, workers_for

pytestmark = pytest.mark.long


def train_on_two_workers(file, **arguments):
    """Return the losses and the last state under each ZeRO stage."""
    file.write_bytes(pickle.dumps(arguments))
    command = [sys.executable, "-m", "tests.support.two_workers", file]
    subprocess.run(command, env=environment(), check=True)
    return pickle.loads(file.read_bytes())


def test_two_workers_reach_the_loss_of_one_under_every_zero_stage(tiny, tmp_path):
    """They start from one worker's checkpoint, and their batches differ in size."""
    llm = CheckedLLM(tiny)
    llm.run(*traffic(40, 0, learn=True))
    replay, _ = replay_of(llm, 0)
    recipe = eagle3_recipe(tiny, learning_rate=3e-3)
    one_worker = workers_for(recipe, replay)
    batch_pairs = [(replay.batch(60), replay.batch(20)) for _ in range(30)]
    one_worker.train_step([replay.batch(50)])

    results = train_on_two_workers(
        tmp_path / "pickle",
        drafter_spec=recipe.drafter_spec,
        config=recipe.config,
        state=copy.deepcopy(one_worker.state_dict()),
        steps=1,
        batch_pairs=batch_pairs,
    )

    expected_losses = [one_worker.train_step([first + second]) for first, second in batch_pairs]
    expected_state = one_worker.state_dict()
    assert expected_losses[-1] < 0.9 * expected_losses[0]
    assert len(results) == 3
    rounding = 0.02 if torch.cpu._is_avx512_bf16_supported() else 1e-4
    for losses, state in results:
        assert losses == pytest.approx(expected_losses, rel=rounding)
        for part in ("average", "exp_avg_sq"):
            for name, expected in expected_state[part].items():
                assert (state[part][name] - expected).norm() < 10 * rounding * expected.norm()
