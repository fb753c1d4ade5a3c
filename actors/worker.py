"""The training workers after the first, which is the trainer's own process."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ray
from torch import distributed

from actors.placement import spawn
from training.crew import Peer, Worker


class WorkerActor:
    def __init__(self) -> None:
        self._worker = Worker()

    def call(self, method: str, *arguments: Any) -> None:
        try:
            getattr(self._worker, method)(*arguments)
        except FloatingPointError:
            raise
        except Exception:
            if distributed.is_initialized():  # so that the others fail now, and do not wait
                distributed.destroy_process_group()
                ray.actor.exit_actor()
            raise


def hire() -> Peer:
    """The worker ends with the process that hired it."""
    actor = spawn(WorkerActor, threads=1)

    def peer(method: str, *arguments: Any) -> Callable[[], object]:
        return partial(ray.get, actor.call.remote(method, *arguments))

    return peer
