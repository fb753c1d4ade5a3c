"""Runs a model on two ranks for deploy/gpu-check.sh: over NCCL, or with --cpu over gloo."""

import os
import sys
import tempfile

import torch
from torch import distributed, multiprocessing

from conf.schema import EngineConfig
from serving.core.batch import ForwardBatch, Segment
from serving.distributed.executor import TensorParallelExecutor
from serving.distributed.group import RankGroup
from serving.models.causal_lm import CausalLM
from serving.models.loader.loading import open_checkpoint
from serving.ops.select import select_backend
from tests.gpu.check import SKIPPED
from tests.support.models import save_tiny

BATCH = ForwardBatch(range(19), [Segment([1, 0], 0, 19, 19)], range(19))


def run_rank(rank, checkpoint, store_path, on_cpu):
    if not on_cpu:
        torch.cuda.set_device(rank)
    backend = select_backend(EngineConfig(backend="torch" if on_cpu else "cuda", threads=1), 16)
    store = distributed.FileStore(store_path, 2)
    group = RankGroup(store, rank, 2, backend.device, share_memory=False)
    ones = torch.ones(3, 5, device=backend.device)
    assert group.all_reduce(ones * (rank + 1)).equal(3 * ones)
    assert group.broadcast(ones * (rank + 1)).equal(ones)

    # Both ranks make the calls themselves. On a GPU, the second pass replays a graph.
    models = [
        CausalLM(checkpoint, backend, executor=TensorParallelExecutor(backend, group)),
        CausalLM(checkpoint, backend),
    ]
    caches = [model.new_cache(2, 32) for model in models]
    first, whole = (model.forward(BATCH, own)[0] for model, own in zip(models, caches, strict=True))
    assert first.equal(models[0].forward(BATCH, caches[0])[0])
    assert (first - whole).abs().max() < 0.05 * whole.abs().max()
    print(f"Rank {rank} has one rank's logits.")


if __name__ == "__main__":
    on_cpu = "--cpu" in sys.argv
    if not on_cpu and torch.cuda.device_count() < 2:
        print("NCCL needs two devices.")
        sys.exit(SKIPPED)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = open_checkpoint(str(save_tiny(folder)))
        multiprocessing.start_processes(
            run_rank,
            (checkpoint, f"{folder}/store", on_cpu),
            nprocs=2,
            start_method="fork" if on_cpu else "spawn",
        )
