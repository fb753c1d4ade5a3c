"""Ends the command when Ray itself fails, since calls to Ray would then hang and never raise."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

import psutil
import ray
from ray.exceptions import RayError

from actors.cluster import ray_private
from actors.cluster.processes import abort, with_descendants
from actors.cluster.ray_cluster import private_daemons
from datastore.silence import SilenceTimer

POLL_SECONDS = 1
GCS_SILENT_SECONDS = 30
FLUSH_SECONDS = 2  # for the errors of open requests to reach their clients
CENSUS_POLLS = 30  # between two listings of Ray's processes
VITAL_DAEMONS = ("gcs_server", "raylet")


@contextmanager
def ray_watchdog(on_failure: Callable[[str], object]) -> Iterator[None]:
    """Watch Ray during the block. If it fails, call `on_failure` from a thread, and exit with 1."""
    stop = threading.Event()
    thread = threading.Thread(target=_Watchdog(on_failure).run, args=[stop], name="ray-watchdog")
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


class _Watchdog:
    def __init__(self, on_failure: Callable[[str], object]) -> None:
        self._on_failure = on_failure
        self._daemons = private_daemons()
        self._node = ray.get_runtime_context().get_node_id()
        self._silence = SilenceTimer(max_gap=4 * POLL_SECONDS)

    def run(self, stop: threading.Event) -> None:
        processes: set[psutil.Process] = set()  # a dead raylet's children are no longer ours
        for poll in count():
            if reason := self._failure():
                self._on_failure(reason)
                time.sleep(FLUSH_SECONDS)
                abort(reason, processes)
            if poll % CENSUS_POLLS == 0:
                processes = with_descendants(self._daemons.values())
            if stop.wait(POLL_SECONDS):
                return

    def _failure(self) -> str | None:
        for name in VITAL_DAEMONS if self._daemons else ():
            if name not in self._daemons or _has_ended(self._daemons[name]):
                return f"Ray's {name} has ended"
        try:
            is_alive = ray_private.is_node_alive(self._node, POLL_SECONDS)
        except RayError:
            # Another's cluster may bring its GCS back. If not, Ray ends this process itself.
            is_hung = self._daemons and self._silence.read() > GCS_SILENT_SECONDS
            return "Ray's gcs_server does not answer" if is_hung else None
        self._silence.reset()
        return None if is_alive else "Ray has given this node up, as its raylet has ended or hung"


def _has_ended(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
