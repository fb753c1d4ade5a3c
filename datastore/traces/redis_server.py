"""A private Redis or Valkey server, on a Unix socket, with its data under home."""

import ctypes
import logging
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal
from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from conf.errors import UserError
from datastore.silence import SilenceTimer
from datastore.traces import redis_files

log = logging.getLogger(__name__)

SOCKET_LINK = "socket"  # in its folder, by which other commands find a running server
PR_SET_PDEATHSIG = 1
START_SECONDS = 30
STUCK_SECONDS = 60
POLL_SECONDS = 2
STARTING_POLL_SECONDS = 0.05
MAX_BACKOFF_SECONDS = 10
OPTIONS = {
    "port": "0",
    "save": "",
    "appendonly": "yes",
    "aof-use-rdb-preamble": "no",  # a snapshot would keep the bytes of deleted entries
    "loglevel": "warning",
}


def find_server() -> str | None:
    """Return the path of an installed Redis or Valkey server."""
    return shutil.which("redis-server") or shutil.which("valkey-server")


def running_url(folder: Path) -> str:
    """Return the URL of the server that another command runs on `folder`."""
    return f"unix://{quote(str((folder / SOCKET_LINK).resolve()))}"


@contextmanager
def private_redis(folder: Path) -> Iterator[str]:
    """Run a server on `folder`, and yield its URL. It is restarted if it ends or hangs."""
    program = find_server()
    if program is None:
        raise UserError(
            f"this home keeps its traces in {folder}; install Redis or Valkey to use it"
        )
    # Not under home, nor TMPDIR, as a socket's path is limited to 107 bytes.
    with tempfile.TemporaryDirectory(prefix="draftloop-", dir="/tmp") as socket_folder:
        socket = f"{socket_folder}/redis.sock"
        supervisor = _Supervisor(program, folder, socket)
        thread = threading.Thread(target=supervisor.run)
        thread.start()
        try:
            supervisor.first_attempt_over.wait(START_SECONDS)
            with suppress(OSError):  # a full disk must not stop the server
                (folder / SOCKET_LINK).unlink(missing_ok=True)
                (folder / SOCKET_LINK).symlink_to(socket)
            yield f"unix://{quote(socket)}"
        finally:
            with suppress(OSError):
                (folder / SOCKET_LINK).unlink()
            supervisor.stop.set()
            thread.join()


class _Supervisor:
    """Keeps one server running until `stop` is set."""

    def __init__(self, program: str, folder: Path, socket: str) -> None:
        self._program = program
        self._folder = folder
        self._socket = socket
        self._failures = 0  # since the server was last ready
        self.first_attempt_over = threading.Event()
        self.stop = threading.Event()

    def run(self) -> None:
        while not self.stop.is_set():
            try:
                self._folder.mkdir(exist_ok=True)
                redis_files.check_manifest(self._folder)
                with _server_process(self._program, self._folder, self._socket) as server:
                    cause = self._watch(server)
                if redis_files.mend(self._folder):
                    continue
            except (OSError, subprocess.SubprocessError) as error:
                cause = str(error)
            if self.stop.is_set():
                return
            if not self._failures:
                log.warning("The private Redis is being restarted: %s", cause)
            self.first_attempt_over.set()
            self._failures += 1
            self.stop.wait(min(self._failures, MAX_BACKOFF_SECONDS))

    def _watch(self, server: "subprocess.Popen[bytes]") -> str:
        """Wait until the server must be replaced, and return why. Setting `stop` ends the wait."""
        silence = SilenceTimer(max_gap=4 * POLL_SECONDS)
        files: list[Path] = []
        while server.poll() is None and silence.read() < STUCK_SECONDS:
            health = _probe(self._socket)
            if health != "silent":
                silence.reset()
            if health == "ready":
                if self._failures:
                    log.info("The private Redis is running again")
                self._failures = 0
                self.first_attempt_over.set()
                files = files or list(self._folder.glob("appendonly*"))
            if not all(file.exists() for file in files):
                return "its files have been deleted"
            if self.stop.wait(POLL_SECONDS if health == "ready" else STARTING_POLL_SECONDS):
                break
        return f"it has ended or hung; see {self._folder / redis_files.LOG}"


@contextmanager
def _server_process(program: str, folder: Path, socket: str) -> Iterator["subprocess.Popen[bytes]"]:
    """Run the server. It also ends if the calling thread does."""
    command = [program]
    for key, value in {**OPTIONS, "unixsocket": socket}.items():
        command += [f"--{key}", value]
    prctl = ctypes.CDLL(None).prctl
    with (folder / redis_files.LOG).open("w") as server_log:
        server = subprocess.Popen(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=server_log,
            stderr=server_log,
            process_group=0,  # Ctrl-C must not stop it before the last traces are written
            preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM),
        )
    try:
        yield server
    finally:
        server.terminate()
        try:
            server.wait(10)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()


def _probe(socket: str) -> Literal["ready", "busy", "silent"]:
    """Send the server a command. It is busy while it loads its data or runs a long script."""
    try:
        with redis.Redis(
            unix_socket_path=socket, socket_timeout=2, retry=Retry(NoBackoff(), 0)
        ) as client:
            client.dbsize()
    except (redis.BusyLoadingError, redis.ResponseError):
        return "busy"
    except redis.RedisError:
        return "silent"
    return "ready"
