"""The stages of deploy/gpu-check.sh. Each is a process, so that one's fault spares the others.

The checks run side by side, and then the engine is timed alone. With --cpu, the kernels run in
Triton's interpreter, gloo stands in for NCCL, and every stage is tiny. Any other argument goes to
pipeline.bench.engine.step.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

CHECK_SECONDS = 330
TOTAL_SECONDS = 570
CPU_SECONDS = 1200
SKIPPED = 77  # the exit status of a stage that this machine cannot run

CUDA, ENGINE = "tests.gpu.test_cuda", "tests.gpu.test_cuda.WholeEngine"
# The tests of each stage, and the one that stands for them under --cpu.
TESTS = {
    "kernels": ([f"{CUDA}.Kernels"], f"{CUDA}.Kernels.test_the_noise_is_the_hosts"),
    "quantised weights": (
        [f"{CUDA}.QuantisedWeights"],
        f"{CUDA}.QuantisedWeights.test_a_matrix_takes_the_bits_of_its_format",
    ),
    "families": (
        [f"{CUDA}.Families"],
        f"{CUDA}.Families.test_a_row_without_a_router_gets_the_expert_that_it_names",
    ),
    "graphs and the same text": ([ENGINE], f"{ENGINE}.test_speculation_and_batches_change_nothing"),
    "training and a swap": (["tests.gpu.test_round"], "tests.gpu.test_round"),
}
GPU_GRID = ["--clients", "1", "16", "64", "--context", "1024", "8192"]
CPU_GRID = [
    "--clients",
    "1",
    "--context",
    "20",
    "--rows",
    "1",
    "4",
    "--steps",
    "2",
    "--probe-mb",
    "1",
]


class Result(NamedTuple):
    name: str
    outcome: str
    seconds: float
    output: str


def run_stage(name, arguments, limit, on_cpu):
    command = [os.environ.get("PYTHON", sys.executable), "-m", *arguments]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    if on_cpu:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    started_at = time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        try:
            done = subprocess.run(command, stdout=log, stderr=log, env=environment, timeout=limit)
            outcome = {0: "passed", SKIPPED: "skipped"}.get(done.returncode, "FAILED")
        except subprocess.TimeoutExpired:
            outcome = "FAILED (out of time)"
        log.seek(0)
        result = Result(name, outcome, time.monotonic() - started_at, log.read())
    print(f"{name}: {outcome} in {result.seconds:.0f} s", flush=True)
    return result


def write_report(path, results):
    summary = [f"{each.name}: {each.outcome} in {each.seconds:.0f} s" for each in results]
    details = [f"\n## {each.name}\n{each.output}" for each in results]
    path.write_text("\n".join([*summary, *details]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.txt"))
    options, for_timing = parser.parse_known_args()
    on_cpu, started_at = options.cpu, time.monotonic()
    limit = CPU_SECONDS if on_cpu else CHECK_SECONDS
    device = ["--cpu"] if on_cpu else []

    results = [run_stage("the machine", ["tests.gpu.machine", *device], limit, on_cpu)]
    write_report(options.report, results)
    if results[0].outcome != "passed":  # the others would quietly run in the interpreter
        sys.exit(results[0].output)
    stages = {
        name: ["unittest", "--verbose", *([tiny] if on_cpu else tests)]
        for name, (tests, tiny) in TESTS.items()
    }
    stages["collectives"] = ["tests.gpu.collectives", *device]
    with ThreadPoolExecutor(min(len(stages), len(os.sched_getaffinity(0)))) as pool:
        deadline = time.monotonic() + limit

        def run(name):
            return run_stage(name, stages[name], max(deadline - time.monotonic(), 1), on_cpu)

        results += pool.map(run, stages)
    write_report(options.report, results)

    with tempfile.TemporaryDirectory() as folder:
        if on_cpu and not for_timing:
            from tests.support.models import save_tiny

            for_timing = [str(save_tiny(folder))]
        # A grid that is given comes later, and so wins. A model's name must not follow a list.
        grid = [*(CPU_GRID if on_cpu else GPU_GRID), "--backend", "cpu" if on_cpu else "auto"]
        left = CPU_SECONDS if on_cpu else TOTAL_SECONDS - (time.monotonic() - started_at)
        results.append(
            run_stage("timing", ["pipeline.bench.engine.step", *grid, *for_timing], left, on_cpu)
        )
    write_report(options.report, results)
    print(f"{results[-1].output}The report is {options.report.resolve()}")
    sys.exit(any(each.outcome.startswith("FAILED") for each in results))


if __name__ == "__main__":
    main()
