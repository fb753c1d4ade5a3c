"""A private Redis or Valkey server, on a Unix socket, with its data under home."""

import ctypes
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from conf.errors import UserError

PR_SET_PDEATHSIG = 1
START_SECONDS = 30


def find_server() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


@contextmanager
def private_redis(folder: Path) -> Iterator[str]:
    """Yields its URL. Call from the main thread: the server ends when the calling thread does."""
    program = find_server()
    if program is None:
        raise UserError(
            f"this home keeps its traces in {folder}; install Redis or Valkey to use it"
        )
    folder.mkdir(exist_ok=True)
    log, prctl = folder / "server.log", ctypes.CDLL(None).prctl
    # Not under home, nor TMPDIR, as a socket's path is limited to 107 bytes.
    with tempfile.TemporaryDirectory(prefix="draftloop-", dir="/tmp") as run, log.open("w") as out:
        socket = f"{run}/redis.sock"
        options = {"port": "0", "unixsocket": socket, "appendonly": "yes", "save": ""}
        server = subprocess.Popen(
            [program, *(word for key, value in options.items() for word in (f"--{key}", value))],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=out,
            process_group=0,  # Ctrl-C must not stop it before the last traces are written
            preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM),
        )
        try:
            _await_start(server, socket, log)
            yield f"unix://{quote(socket)}"
        finally:
            server.terminate()
            try:
                server.wait(10)
            except subprocess.TimeoutExpired:
                server.kill()
                server.wait()


def _await_start(server: "subprocess.Popen[bytes]", socket: str, log: Path) -> None:
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            with redis.Redis(unix_socket_path=socket, retry=Retry(NoBackoff(), 0)) as client:
                client.dbsize()  # fails while the data is still loading
            return
        except redis.RedisError:
            time.sleep(0.05)
    raise UserError(f"the private Redis did not start; see {log}")
