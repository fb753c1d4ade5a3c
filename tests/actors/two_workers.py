"""Run by test_workers.py, since a process joins only one group of workers in its life."""

import pickle
import sys
from pathlib import Path

from actors.cluster import ray_cluster
from training.crew import Crew
from training.head_course import HeadCourse


def main(file):
    blueprint, config, state, steps, pairs = pickle.loads(Path(file).read_bytes())
    with ray_cluster(None):
        from actors.placement import here
        from actors.worker import hire

        crew, results = Crew(HeadCourse(blueprint, config), hire(1, here())), []
        for stage in range(3):
            crew.begin(state, steps, stage)
            results.append(([crew.step(pair) for pair in pairs], crew.state()))
    Path(file).write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
