"""Ranks as threads of this process, over shared memory or the real gloo."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import distributed

from conf.schema import EngineConfig
from serving.distributed.executor import TensorParallelExecutor
from serving.distributed.group import RankGroup
from serving.models.causal_lm import CausalLM
from serving.ops.cpu.backend import instruction_sets
from serving.ops.select import select_backend


def _stop():
    raise SystemExit


@contextlib.contextmanager
def threaded_ranks(size, share_memory=True):
    """All of them, the first one first. Their products take float32, which hides no error."""
    backend = next(name for name in instruction_sets() if "bf16" not in name)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store, backend = distributed.HashStore(), select_backend(EngineConfig(backend, 1), 16)

    def join(rank):
        group = RankGroup(store, rank, size, torch.device("cpu"), share_memory=share_memory)
        return TensorParallelExecutor(backend, group)

    with ThreadPoolExecutor(size) as pool:
        first, *others = pool.map(join, range(size))
        first.remote_builders = [
            lambda *order, rank=rank: rank.build_local(*order) or int for rank in others
        ]
        for rank in others:
            pool.submit(rank.worker_loop)
        try:
            yield [first, *others]
        finally:
            with contextlib.suppress(SystemExit):
                first.call(_stop)


def sharded(checkpoint, ranks, int8=False):
    return ranks.build(CausalLM, checkpoint, ranks.backend, int8, ranks)
