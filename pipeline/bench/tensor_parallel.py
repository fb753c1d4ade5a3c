"""Runs a measurement on tensor-parallel ranks, placed as a server's are."""

import gc
import os
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from conf.schema import Config
from pipeline.bench.memory import private_bytes
from pipeline.launch.cluster import plan_placement
from serving.distributed.executor import TensorParallelExecutor
from serving.ops.memory import release_freed_memory

T = TypeVar("T")


class FirstRank:
    """A Ray actor. The first rank exits when another does, so it cannot be the caller's process."""

    def run(
        self,
        start: Callable[[], TensorParallelExecutor],
        measure: Callable[[TensorParallelExecutor], T],
    ) -> T:
        return measure(start())


def run_on_ranks(
    config: Config, head_dim: int, measure: Callable[[TensorParallelExecutor], T]
) -> T:
    """Start `config.tensor_parallel` ranks, call `measure` on the first, and end them all.

    Needs `open_cluster`.
    """
    # These import ray, which the cluster must configure first.
    from actors import rpc
    from actors.cluster.placement import for_rank, reserve
    from actors.engine.tensor_parallel import start_ranks

    plan = plan_placement(config)
    with reserve(plan) as group:
        actor = rpc.spawn(FirstRank, for_rank(plan, group, 0))
        start = partial(start_ranks, config.engine, head_dim, plan, group)
        try:
            return actor.call(FirstRank.run, start, measure).result()
        finally:
            actor.kill()


def private_bytes_by_rank(ranks: TensorParallelExecutor) -> list[int]:
    """Measure every rank's private memory. All ranks must run it, so pass it to `ranks.call`."""
    gc.collect()
    release_freed_memory()
    own = torch.tensor([private_bytes(os.getpid())], device=ranks.backend.device)
    return ranks.group.all_gather(own).flatten().tolist()
