"""What the trainer costs a new server whose load never pauses, until it has promoted a head.

python -m pipeline.bench.system.trainer REQUESTS.jsonl [KEY=VALUE ...]

Requests are decoded plainly, so every gap between two chunks is one pass. Those during which the
trainer used no processor time give the speed without it.
"""

import sys
import tempfile
import time
from itertools import cycle, pairwise
from pathlib import Path

import numpy as np
import psutil

from pipeline.bench.model import bodies
from tests.support.models import DEFAULT
from tests.support.servers import Server


def gaps(server, trainer, body):
    """(seconds, the trainer's processor seconds) between each two chunks of a reply."""
    body = body | {"temperature": 0, "speculation": False, "stream": True}
    with server.http.stream("POST", "/v1/chat/completions", json=body) as reply:
        marks = [
            np.array([time.perf_counter(), sum(trainer.cpu_times()[:2])])
            for line in reply.iter_lines()
            if line.startswith("data: {")
        ]
    return [after - before for before, after in pairwise(marks)]


def main(file, *options):
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(DEFAULT, Path(folder, "home"), "engine.stream_ms=0", *options) as server,
    ):
        trainer, started, found = server.actor("TrainerActor"), time.monotonic(), []
        for count, body in enumerate(cycle(bodies(file)), 1):  # noqa: B007
            own, status = gaps(server, trainer, body), server.status()
            found += own if status["trainer"]["state"] == "training" else []
            if status["drafter"]["version"]:
                break
        elapsed = time.monotonic() - started
        memory = sum(
            p.memory_info().rss for p in [psutil.Process(server.process.pid), *server.children()]
        )
    seconds, used = np.array(found).T
    quiet = np.convolve(used, np.ones(5), "same") == 0  # processor time is counted in 10 ms ticks
    print(
        f"Promoted after {elapsed:.0f} s, {count} requests and {status['trainer']['steps']} steps."
    )
    print(f"While it had work, the trainer used {used.sum() / seconds.sum():.2f} of a core,")
    print(f"and cost {1 - seconds[quiet].mean() / seconds.mean():.1%} of the decoding speed.")
    print(f"All processes together hold {memory / 1e9:.1f} GB.")


if __name__ == "__main__":
    main(*sys.argv[1:])
