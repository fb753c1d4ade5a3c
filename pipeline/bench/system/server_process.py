"""`draftloop serve` as a child process, by default in a throwaway home."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import httpx
import psutil

from conf.errors import UserError
from pipeline.launch.port import reserve_port
from serving.core.status import ServerStatus

# -P keeps the working folder off the path, where a user's pipeline.py would shadow ours.
COMMAND = (sys.executable, "-P", "-c", "from pipeline.cli import main; main()", "serve")
START_SECONDS = 600
STOP_SECONDS = 60
POLL_SECONDS = 0.2
ROLES = ("EngineActor", "TrainerActor", "redis")


class ServerProcess:
    """A context manager that starts the server. Call `wait_until_ready` before any request."""

    def __init__(
        self,
        settings: Sequence[str],
        env: Mapping[str, str] | None = None,
        home: Path | None = None,
    ) -> None:
        self._given_home = home
        self._settings = settings
        self._env = {**os.environ, **(env or {})}

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(prefix="draftloop-bench-")
        self.home = self._given_home or Path(self._folder.name, "home")
        self._log = Path(self._folder.name, "server.log")
        with reserve_port("127.0.0.1", 0) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        own_settings = ["host=127.0.0.1", f"port={port}", f"home={self.home}"]
        with self._log.open("w") as log:
            self._child = subprocess.Popen(
                [*COMMAND, *self._settings, *own_settings],
                stdout=log,
                stderr=log,
                env=self._env,
                process_group=0,  # so that Ctrl-C stops the benchmark, which then stops it
            )
        self.process = psutil.Process(self._child.pid)  # it serves the HTTP
        return self

    def __exit__(self, *exception: object) -> None:
        processes = self.processes()
        self.stop()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._child.wait()
        self.http.close()
        self._folder.cleanup()

    @property
    def exit_code(self) -> int | None:
        return self._child.poll()

    def stop(self) -> int | None:
        """Send SIGTERM, and return the exit code, or None if it goes on running."""
        self._child.terminate()
        self.wait_for_exit(STOP_SECONDS)
        return self.exit_code

    def wait_for_exit(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(seconds)

    def is_healthy(self) -> bool:
        try:
            return self.http.get("/health").status_code == 200
        except httpx.TransportError:
            return False

    def wait_until_ready(self) -> None:
        """Wait for the engine, and for the trainer, whose start would take time from a timing."""
        self.wait_until(self._is_ready, "the server to start")

    def wait_until(self, condition: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not condition():
            if self._child.poll() is not None:
                raise UserError(f"the server ended:\n{self._log.read_text()}")
            if time.monotonic() > deadline:
                raise UserError(f"timed out waiting for {what}:\n{self._log.read_text()}")
            time.sleep(POLL_SECONDS)

    def status(self) -> ServerStatus:
        return self.http.get("/admin/status").json()

    def processes(self) -> list[psutil.Process]:
        """List the server's own process, and all that it has started."""
        try:
            return [self.process, *self.process.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def _is_ready(self) -> bool:
        if not self.is_healthy():
            return False
        trainer = self.status()["trainer"]
        if trainer["state"] == "failing":
            raise UserError(f"the trainer cannot start: {trainer['error']}")
        return trainer["state"] not in ("starting", "unreachable")


@contextmanager
def suspended(servers: Iterable[ServerProcess]) -> Iterator[None]:
    """Stop the servers' processes within the block, so that they take no time from another."""
    processes = [process for server in servers for process in server.processes()]
    try:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def role_of(process: psutil.Process) -> str:
    """Tell what one of a server's children is: one of `ROLES`, or else a part of "Ray"."""
    title = " ".join(process.cmdline())[:30]  # Ray's own daemons name the others further on
    return next((role for role in ROLES if role in title), "Ray")
