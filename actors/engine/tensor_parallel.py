"""Starts an engine's tensor-parallel ranks. If one of them ends, they all do."""

import logging
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ray.util.placement_group import PlacementGroup

from actors import rpc
from actors.cluster.placement import for_rank
from actors.cluster.ray_store import RayStore
from actors.cluster.resources import ResourcePlan
from actors.rpc import ActorHandle, RemoteCall
from conf.schema import EngineConfig
from serving.distributed.executor import TensorParallelExecutor
from serving.distributed.group import RankGroup
from serving.distributed.numa import pin_rank
from serving.ops.memory import release_freed_memory
from serving.ops.select import select_backend, usable_cores

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankSetup:
    config: EngineConfig
    head_dim: int
    plan: ResourcePlan
    store: RayStore | None  # None if there is one rank


class RankActor:
    """A rank after the first, which is the engine's own process."""

    def join(self, setup: RankSetup, rank: int) -> None:
        self._executor = _join_group(setup, rank)

    def build_local(self, key: int, message: bytes) -> None:
        self._executor.build_local(key, message)
        release_freed_memory()

    def worker_loop(self) -> None:
        try:
            self._executor.worker_loop()
        except Exception as error:
            log.warning("A rank has ended: %s", str(error).partition("\n")[0])
        os._exit(1)  # so that the others fail now, and do not wait for it


def start_ranks(
    config: EngineConfig, head_dim: int, plan: ResourcePlan, group: PlacementGroup
) -> TensorParallelExecutor:
    """Make this process the first rank of the placement group, and spawn the others.

    This process then exits as soon as any of them does.
    """
    store = RayStore.create(plan.ranks) if plan.ranks > 1 else None
    setup = RankSetup(config, head_dim, plan, store)
    actors = [rpc.spawn(RankActor, for_rank(plan, group, rank)) for rank in range(1, plan.ranks)]
    joins = [actor.call(RankActor.join, setup, rank) for rank, actor in enumerate(actors, 1)]
    if actors:
        watch = partial(_run_until_one_ends, actors, joins)
        threading.Thread(target=watch, name="rank-watcher", daemon=True).start()
    executor = _join_group(setup, 0)
    rpc.gather(joins)
    executor.remote_builders = [partial(_build_on, actor) for actor in actors]
    return executor


def _join_group(setup: RankSetup, rank: int) -> TensorParallelExecutor:
    config, plan = setup.config, setup.plan
    # With a GPU the threads stay unset: if it turns out to be too old, all the cores take over.
    if plan.requires_gpu:
        config = replace(config, backend="cuda")
    elif not plan.on_gpu:
        if plan.ranks > 1:
            pin_rank(rank)
        config = replace(
            config,
            backend="cpu" if config.backend == "auto" else config.backend,
            threads=config.threads or min(plan.cores, usable_cores()),
        )
    backend = select_backend(config, setup.head_dim)
    return TensorParallelExecutor(backend, RankGroup(setup.store, rank, plan.ranks, backend.device))


def _build_on(actor: ActorHandle[RankActor], key: int, message: bytes) -> Callable[[], object]:
    """Start building an object on another rank, and return a function that waits for it."""
    return actor.call(RankActor.build_local, key, message).result


def _run_until_one_ends(
    actors: list[ActorHandle[RankActor]], joins: list[RemoteCall[None]]
) -> None:
    """Run the other ranks' loops once they have joined, and exit this process if one fails."""
    try:
        rpc.gather(joins)
        rpc.first_result([actor.call(RankActor.worker_loop) for actor in actors])
    except Exception as error:
        log.warning("A rank is lost: %s", getattr(error, "cause", None) or type(error).__name__)
    os._exit(1)
