"""The training workers from rank 1 on, as Ray actors. Rank 0 is the trainer's own process."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Concatenate, ParamSpec

from actors.cluster.ray_store import RayStore
from actors.rpc import ActorOptions, spawn
from conf.schema import TrainConfig
from datastore.traces.store import StoreAddress
from serving.models.draft.drafter import DrafterSpec
from serving.ops.memory import keep_freed_memory
from training.recipes.base import build_recipe
from training.worker import TrainWorker
from training.worker_group import RemoteWorkers, Wait, WorkerHandle

log = logging.getLogger(__name__)

P = ParamSpec("P")
WorkerMethod = Callable[Concatenate[TrainWorker, P], object]


class WorkerActor:
    def __init__(self, address: StoreAddress | None) -> None:
        self._features = address.open_features() if address else None

    def create(self, drafter_spec: DrafterSpec, config: TrainConfig, device: str) -> None:
        keep_freed_memory()
        with _exit_on_failure():
            self._worker = TrainWorker(build_recipe(drafter_spec, config, device), self._features)

    def execute(
        self, method: WorkerMethod[...], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        """Run a call that `RayWorkerHandle.submit` has had checked."""
        with _exit_on_failure():
            method(self._worker, *args, **kwargs)


class RayWorkerHandle(WorkerHandle):
    def __init__(self, options: ActorOptions, address: StoreAddress | None) -> None:
        self._actor = spawn(WorkerActor, replace(options, max_concurrency=1), address)

    def create(self, drafter_spec: DrafterSpec, config: TrainConfig, device: str) -> Wait:
        return self._actor.call(WorkerActor.create, drafter_spec, config, device).result

    def submit(self, method: WorkerMethod[P], /, *args: P.args, **kwargs: P.kwargs) -> Wait:
        return self._actor.call(WorkerActor.execute, method, args, kwargs).result


def spawn_workers(
    count: int, options: ActorOptions, address: StoreAddress | None = None
) -> RemoteWorkers:
    """Start workers that read features from `address`. They end with this process."""
    handles = [RayWorkerHandle(options, address) for _ in range(count)]
    return RemoteWorkers(handles, RayStore.create(count + 1) if count else None)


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
