"""The training workers after the first, which is the trainer's own process."""

import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import ray

from actors.placement import spawn
from training.crew import Peer, Worker

log = logging.getLogger(__name__)


class WorkerActor:
    def __init__(self) -> None:
        self._worker = Worker()

    def call(self, method: str, *arguments: Any) -> None:
        try:
            getattr(self._worker, method)(*arguments)
        except FloatingPointError:
            raise
        except Exception:
            log.exception("A training worker failed")
            os._exit(1)  # so that the others fail now, and do not wait for it


def hire() -> Peer:
    """The worker ends with the process that hired it."""
    actor = spawn(WorkerActor, threads=1)

    def peer(method: str, *arguments: Any) -> Callable[[], object]:
        return partial(ray.get, actor.call.remote(method, *arguments))

    return peer
