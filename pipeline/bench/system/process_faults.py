"""Kills or freezes each process of a loaded server in turn, and checks how it copes.

    python -m pipeline.bench.system.process_faults --seed 1

After each fault, /health must agree with what a request gets within 10 s, and the server must then
recover or exit with 1. No request may hang or change its text, and no process may be left over.
"""

import random
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import psutil

from conf.errors import UserError
from pipeline.bench.cli import BenchmarkParser, comma_separated, run_as_script
from pipeline.bench.system.server_process import ServerProcess

DEFAULTS = (
    "model=HuggingFaceTB/SmolLM2-135M-Instruct",
    "engine.stuck_seconds=20",
    "train.stuck_seconds=25",
    "api.drain_seconds=2",
)
# How each one's command line starts, or the name of its program or script.
PROCESSES = {
    "engine": "ray::EngineActor",
    "trainer": "ray::TrainerActor",
    "redis": "redis-server",
    "log_monitor": "log_monitor.py",
    "gcs_server": "gcs_server",
    "raylet": "raylet",
    "dashboard_agent": "ray::DashboardAgent",
    "runtime_env_agent": "ray::RuntimeEnvAgent",
}
FAULTS = [f"{how}:{name}" for name in PROCESSES for how in ("kill", "freeze")]
REQUEST = {"prompt": "One, two,", "max_tokens": 8, "temperature": 0}
CLIENTS = 2
TRUTH_SECONDS = 10
ANSWER_SECONDS = 5  # for a request to a server that says that it is healthy
HANG_SECONDS = 150
RECOVERY_SECONDS = 300  # a trainer that freezes as it starts is first given two minutes to import


def run(settings: Sequence[str], faults: Sequence[str]) -> None:
    remaining = list(faults)
    while remaining:
        with ServerProcess(settings) as server:
            server.wait_until_ready()
            text = _complete(server, HANG_SECONDS)
            processes: set[psutil.Process] = set()
            with _load(server, text) as outcomes:
                while remaining and server.exit_code is None:
                    processes.update(server.processes())
                    fault = remaining.pop(0)
                    print(f"{fault}: {_inject(server, fault, text)}", flush=True)
            if server.exit_code is None:
                processes.update(server.processes())
                print(f"SIGTERM: exit code {server.stop()}")
            print(f"Requests: {dict(outcomes)}", flush=True)
            _require(set(outcomes) <= {"same", "503", "no connection"}, "a request went wrong")
            _, alive = psutil.wait_procs(processes, timeout=ANSWER_SECONDS)
            left = [each.name() for each in alive if each.status() != psutil.STATUS_ZOMBIE]
            _require(not left, f"processes are left over: {left}")


def _inject(server: ServerProcess, fault: str, text: str) -> str:
    """Cause a fault, wait for the server to recover or to exit, and describe what it did."""
    how, name = fault.split(":")
    started_at = time.monotonic()
    process = _find(server, name)
    if how == "kill":
        process.kill()
    else:
        process.suspend()
    health, since = server.is_healthy(), 0.0
    while time.monotonic() - started_at < TRUTH_SECONDS and server.exit_code is None:
        time.sleep(0.2)
        if health and not server.is_healthy():
            health, since = False, time.monotonic() - started_at
    if server.is_healthy():
        is_answered = _complete(server, ANSWER_SECONDS) == text
        _require(is_answered or not server.is_healthy(), f"{fault}: /health is 200 in vain")
    verdict = "/health stayed 200" if health else f"/health failed after {since:.1f} s"

    def has_recovered() -> bool:
        with suppress(httpx.TransportError):
            return server.is_healthy() and not any(server.status()["parts"].values())
        return False

    # A frozen part of Ray may never be missed, but then it must not hold up the exit either.
    while server.exit_code is None and not has_recovered():
        _require(time.monotonic() - started_at < RECOVERY_SECONDS, f"{fault}: it does not recover")
        time.sleep(0.2)
    if server.exit_code is None and how == "freeze" and name in ("gcs_server", "raylet"):
        server.wait_for_exit(HANG_SECONDS)
    _require(server.exit_code in (None, 1), f"{fault}: the exit code is {server.exit_code}")
    outcome = "well" if server.exit_code is None else "exit code 1"
    return f"{verdict}; {outcome} after {time.monotonic() - started_at:.0f} s"


def _find(server: ServerProcess, name: str) -> psutil.Process:
    def matches() -> list[psutil.Process]:
        found = []
        for process in server.processes():
            with suppress(psutil.Error):
                words = " ".join(process.cmdline()).split()[:3]
                if any(word.rpartition("/")[2].startswith(PROCESSES[name]) for word in words):
                    found.append(process)
        return found

    _require(bool(matches()), f"the server has no {name}")
    return matches()[0]


@contextmanager
def _load(server: ServerProcess, text: str) -> Iterator[Counter[str]]:
    """Keep clients busy during the block, and count their outcomes."""
    outcomes: Counter[str] = Counter()
    done = threading.Event()

    def client() -> None:
        while not done.wait(0.2):
            reply = _complete(server, HANG_SECONDS)
            outcomes["same" if reply == text else reply] += 1

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client) for _ in range(CLIENTS)]
        try:
            yield outcomes
        finally:
            done.set()
        for each in clients:
            each.result()


def _complete(server: ServerProcess, seconds: float) -> str:
    """Return the reply's text, or else what happened instead."""
    try:
        reply = server.http.post("/v1/completions", json=REQUEST, timeout=seconds)
    except httpx.TimeoutException:
        return "hung"
    except httpx.TransportError:
        return "no connection"
    return reply.json()["choices"][0]["text"] if reply.is_success else str(reply.status_code)


def _require(condition: bool, failure: str) -> None:
    if not condition:
        raise UserError(failure)


def main(argv: Sequence[str] | None = None) -> None:
    parser = BenchmarkParser(__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of their order")
    parser.add_argument("--faults", type=comma_separated, default=FAULTS, help=",".join(FAULTS))
    options, settings, _ = parser.parse_with_config(argv, DEFAULTS)
    if unknown := set(options.faults) - set(FAULTS):
        parser.error(f"there is no fault {min(unknown)}")
    run(settings, random.Random(options.seed).sample(options.faults, len(options.faults)))


if __name__ == "__main__":
    run_as_script(main)
