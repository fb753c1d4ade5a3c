"""Run by test_workers.py, since a process joins only one group of workers in its life."""

import pickle
import sys
from pathlib import Path

from actors.cluster.ray_cluster import ray_cluster
from training.recipes.eagle3 import Eagle3Recipe
from training.worker_group import WorkerGroup


def main(file):
    drafter_spec, config, state, steps, pairs = pickle.loads(Path(file).read_bytes())
    with ray_cluster(None):
        from actors.cluster.placement import here
        from actors.trainer.worker import spawn_workers

        workers, results = (
            WorkerGroup(Eagle3Recipe(drafter_spec, config), spawn_workers(1, here())),
            [],
        )
        for stage in range(3):
            workers.load_state_dict(state, steps, stage)
            results.append(([workers.train_step(pair) for pair in pairs], workers.state_dict()))
    Path(file).write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
