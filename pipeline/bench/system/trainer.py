"""What the trainer costs a new server whose load never pauses, until it has promoted a head.

    python -m pipeline.bench.system.trainer REQUESTS.jsonl

Requests are decoded plainly, so every gap between two chunks is one pass. Those during which the
trainer used no processor time give the speed without it.
"""

import time
from collections.abc import Sequence
from itertools import cycle, pairwise
from typing import NamedTuple

import numpy as np
import psutil

from conf.errors import UserError
from pipeline.bench.cli import BenchmarkParser, run_as_script
from pipeline.bench.memory import resident_bytes
from pipeline.bench.system.server_process import ServerProcess, cpu_seconds, role_of
from pipeline.bench.workload import Body, read_bodies, route_of

DEFAULTS = ("engine.stream_ms=0",)
# Processor time is counted in ticks of 10 ms, so a pass is quiet only if its neighbours are too.
QUIET_WINDOW = 5


class Times(NamedTuple):
    seconds: float
    trainer_cpu_seconds: float


def run(settings: Sequence[str], file: str) -> None:
    bodies = cycle(read_bodies(file))
    passes: list[Times] = []
    requests = 0
    with ServerProcess(settings) as server:
        server.wait_until_ready()
        trainer = next(each for each in server.processes() if role_of(each) == "TrainerActor")
        started_at = time.monotonic()
        status = server.status()
        while not status["drafter"]["version"]:
            if status["trainer"]["state"] in ("off", "failing"):
                raise UserError(f"no head will be promoted: the trainer is {status['trainer']}")
            timed = time_passes(server, trainer, next(bodies))
            requests += 1
            status = server.status()
            if status["trainer"]["state"] == "training":
                passes += timed
        elapsed = time.monotonic() - started_at
        memory = sum(resident_bytes(process.pid) for process in server.processes())
    steps = status["trainer"]["steps"]
    print(f"Promoted after {elapsed:.0f} s, {requests} requests and {steps} steps.")
    print(describe_cost(passes))
    print(f"All processes together hold {memory / 1e9:.1f} GB.")


def time_passes(server: ServerProcess, trainer: psutil.Process, body: Body) -> list[Times]:
    """Stream one reply, and return the times between each two of its chunks."""
    body = body | {"temperature": 0, "speculation": False, "stream": True}
    with server.http.stream("POST", route_of(body), json=body) as response:
        if response.is_error:
            raise UserError(f"the server refused a request: {response.read().decode()}")
        marks = [
            Times(time.perf_counter(), cpu_seconds(trainer))
            for line in response.iter_lines()
            if line.startswith("data: {")
        ]
    return [
        Times(end.seconds - start.seconds, end.trainer_cpu_seconds - start.trainer_cpu_seconds)
        for start, end in pairwise(marks)
    ]


def describe_cost(passes: Sequence[Times]) -> str:
    """Compare all the passes with those during which the trainer was quiet."""
    if len(passes) < QUIET_WINDOW:
        return "Too few passes ran while the trainer had work to tell what it cost."
    seconds, cpu = np.array(passes).T
    used = f"While it had work, the trainer used {cpu.sum() / seconds.sum():.2f} of a core,\n"
    quiet = np.convolve(cpu, np.ones(QUIET_WINDOW), "same") == 0
    if not quiet.any():
        return used + "and never paused, so its cost is unknown."
    return (
        used + f"and cost {1 - seconds[quiet].mean() / seconds.mean():.1%} of the decoding speed."
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = BenchmarkParser(__doc__)
    parser.add_argument("file", metavar="REQUESTS.jsonl")
    options, settings, _ = parser.parse_with_config(argv, DEFAULTS)
    run(settings, options.file)


if __name__ == "__main__":
    run_as_script(main)
