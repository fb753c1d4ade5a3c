"""A private Redis or Valkey server, on a Unix socket, with its data under home."""

import ctypes
import logging
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from conf.errors import UserError

log = logging.getLogger(__name__)

PR_SET_PDEATHSIG = 1
START_SECONDS = 30
STUCK_SECONDS = 60
POLL_SECONDS = 2
OPTIONS = {
    "port": "0",
    "save": "",
    "appendonly": "yes",
    "aof-use-rdb-preamble": "no",  # a snapshot would keep the bytes of deleted entries
    "loglevel": "warning",
}


def find_server() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


@contextmanager
def private_redis(folder: Path) -> Iterator[str]:
    """Yields its URL. One that ends or sticks is replaced."""
    program = find_server()
    if program is None:
        raise UserError(
            f"this home keeps its traces in {folder}; install Redis or Valkey to use it"
        )
    folder.mkdir(exist_ok=True)
    # Not under home, nor TMPDIR, as a socket's path is limited to 107 bytes.
    with tempfile.TemporaryDirectory(prefix="draftloop-", dir="/tmp") as run:
        socket, tried, stop = f"{run}/redis.sock", threading.Event(), threading.Event()
        keeper = threading.Thread(target=_keep, args=(program, folder, socket, tried, stop))
        keeper.start()
        try:
            tried.wait(START_SECONDS)
            yield f"unix://{quote(socket)}"
        finally:
            stop.set()
            keeper.join()


def _keep(
    program: str, folder: Path, socket: str, tried: threading.Event, stop: threading.Event
) -> None:
    failures = 0
    while not stop.is_set():
        try:
            with _running(program, folder, socket) as server:
                answered = time.monotonic()
                while server.poll() is None and time.monotonic() - answered < STUCK_SECONDS:
                    if (ready := _is_ready(socket)) is not None:
                        answered = time.monotonic()
                    if ready:
                        failures = 0
                        tried.set()
                    if stop.wait(POLL_SECONDS if ready else 0.05):
                        return
            cause = f"see {folder / 'server.log'}"
        except OSError as error:
            cause = str(error)
        if not failures:
            log.warning("The private Redis is being restarted: %s", cause)
        tried.set()
        stop.wait(min(failures := failures + 1, 10))


@contextmanager
def _running(program: str, folder: Path, socket: str) -> Iterator["subprocess.Popen[bytes]"]:
    """The server also ends if the calling thread does."""
    prctl, options = ctypes.CDLL(None).prctl, OPTIONS | {"unixsocket": socket}
    with (folder / "server.log").open("w") as out:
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
        yield server
    finally:
        server.terminate()
        try:
            server.wait(10)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()


def _is_ready(socket: str) -> bool | None:
    """False while it loads its data or is busy, and None if it does not answer."""
    try:
        with redis.Redis(
            unix_socket_path=socket, socket_timeout=2, retry=Retry(NoBackoff(), 0)
        ) as client:
            client.dbsize()
    except (redis.BusyLoadingError, redis.ResponseError):
        return False
    except redis.RedisError:
        return None
    return True
