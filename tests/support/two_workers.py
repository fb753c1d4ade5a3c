"""Trains on two workers for test_workers.py, since a process joins only one group in its life.

It takes a file that holds the pickled arguments of `train`, and replaces them with the result.
"""

import pickle
import sys
from pathlib import Path

from actors.cluster.ray_cluster import ray_cluster
from training.recipes.eagle3 import Eagle3Recipe
from training.worker_group import WorkerGroup


def train(drafter_spec, config, state, steps, batch_pairs):
    """Return the losses and the last state under each ZeRO stage."""
    with ray_cluster(None):
        # These import ray, which the cluster must configure first.
        from actors.cluster.placement import here
        from actors.trainer.worker import spawn_workers

        workers = WorkerGroup(Eagle3Recipe(drafter_spec, config), spawn_workers(1, here()))
        results = []
        for zero_stage in range(3):
            workers.load_state_dict(state, steps, zero_stage)
            losses = [workers.train_step(pair) for pair in batch_pairs]
            results.append((losses, workers.state_dict()))
        return results


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_bytes(pickle.dumps(train(**pickle.loads(file.read_bytes()))))
