"""Finds the processes that this one has started, and ends them when nothing gentler can."""

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import NoReturn

import psutil

log = logging.getLogger(__name__)


def with_descendants(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found.update([process, *process.children(recursive=True)])
    return found


def kill_all(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # which psutil also raises if its id has been reused
            process.kill()


def abort(reason: str, orphans: Iterable[psutil.Process] = ()) -> NoReturn:
    """Kill this process's descendants, and any `orphans` that once were, and exit with 1."""
    log.error("Exiting: %s", reason)
    kill_all(with_descendants([*psutil.Process().children(), *orphans]))
    os._exit(1)
