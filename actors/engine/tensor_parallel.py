"""An engine's ranks after the first, which is the engine's own process. They end together."""

import logging
import os
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import ray

from actors.cluster.placement import for_rank, spawn
from actors.cluster.ray_store import RayStore
from actors.cluster.resources import ResourcePlan
from conf.schema import EngineConfig
from serving.distributed.executor import TensorParallelExecutor
from serving.distributed.group import RankGroup
from serving.ops.memory import release_freed_memory
from serving.ops.select import select_backend, usable_cores

log = logging.getLogger(__name__)


class RankActor:
    def join(self, *settings: Any) -> None:
        self._ranks = _join(*settings)

    def copy(self, key: int, order: bytes) -> None:
        self._ranks.build_local(key, order)
        release_freed_memory()

    def follow(self) -> None:
        try:
            self._ranks.worker_loop()
        except Exception as error:
            log.warning("A rank has ended: %s", str(error).partition("\n")[0])
        os._exit(1)  # so that the others fail now, and do not wait for it


def start_ranks(
    config: EngineConfig, head_dim: int, layout: ResourcePlan, group: Any
) -> TensorParallelExecutor:
    """Makes this process the first rank of a placement group. It ends as soon as another does."""
    rendezvous = RayStore.of(layout.ranks) if layout.ranks > 1 else None
    others = {n: spawn(RankActor, for_rank(layout, group, n)) for n in range(1, layout.ranks)}
    joins = [
        actor.join.remote(config, head_dim, layout, n, rendezvous) for n, actor in others.items()
    ]
    if others:
        threading.Thread(target=_watch, args=(list(others.values()), joins), daemon=True).start()
    ranks = _join(config, head_dim, layout, 0, rendezvous)
    ray.get(joins)
    ranks.remote_builders = [partial(_send, actor) for actor in others.values()]
    return ranks


def _join(
    config: EngineConfig, head_dim: int, layout: ResourcePlan, rank: int, rendezvous: Any
) -> TensorParallelExecutor:
    # A GPU that turns out to be too old leaves the work to all the cores.
    threads = config.threads or (None if layout.on_gpu else min(layout.cores, usable_cores()))
    name = "cpu" if config.backend == "auto" and not layout.on_gpu else config.backend
    backend = select_backend(replace(config, backend=name, threads=threads), head_dim)
    return TensorParallelExecutor(
        backend, RankGroup(rendezvous, rank, layout.ranks, backend.device)
    )


def _send(actor: Any, key: int, order: bytes) -> Callable[[], object]:
    return partial(ray.get, actor.copy.remote(key, order))


def _watch(actors: list[Any], joins: list[Any]) -> None:
    try:
        ray.get(joins)
        ray.get(ray.wait([actor.follow.remote() for actor in actors])[0])
    except Exception as error:
        log.warning("A rank is lost: %s", getattr(error, "cause", None) or type(error).__name__)
    os._exit(1)
