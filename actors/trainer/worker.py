"""The training workers from rank 1 on, as Ray actors. Rank 0 is the trainer's own process."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Concatenate, ParamSpec

import ray

from actors.cluster.placement import Place, spawn
from actors.cluster.ray_store import RayStore
from conf.schema import TrainConfig
from serving.models.draft.drafter import DrafterSpec
from training.recipes.base import build_recipe
from training.worker import TrainWorker
from training.worker_group import RemoteWorkers, Wait, WorkerHandle

log = logging.getLogger(__name__)

P = ParamSpec("P")
WorkerMethod = Callable[Concatenate[TrainWorker, P], object]


class WorkerActor:
    def create(self, drafter_spec: DrafterSpec, config: TrainConfig, device: str) -> None:
        with _exit_on_failure():
            self._worker = TrainWorker(build_recipe(drafter_spec, config, device))

    def execute(self, method: WorkerMethod[P], *args: P.args, **kwargs: P.kwargs) -> None:
        with _exit_on_failure():
            method(self._worker, *args, **kwargs)


class RayWorkerHandle(WorkerHandle):
    def __init__(self, place: Place) -> None:
        self._actor = spawn(WorkerActor, place, threads=1)

    def create(self, drafter_spec: DrafterSpec, config: TrainConfig, device: str) -> Wait:
        return partial(ray.get, self._actor.create.remote(drafter_spec, config, device))

    def submit(self, method: WorkerMethod[P], /, *args: P.args, **kwargs: P.kwargs) -> Wait:
        return partial(ray.get, self._actor.execute.remote(method, *args, **kwargs))


def spawn_workers(count: int, place: Place) -> RemoteWorkers:
    """Start this many workers. They end with the process that started them."""
    handles = [RayWorkerHandle(place) for _ in range(count)]
    return RemoteWorkers(handles, RayStore.of(count + 1) if count else None)


@contextmanager
def _exit_on_failure() -> Iterator[None]:
    """End this process on an error, so that the other ranks fail now instead of waiting for it."""
    try:
        yield
    except FloatingPointError:
        raise  # all ranks raise this together
    except Exception:
        log.exception("A training worker failed")
        os._exit(1)
