"""Optimises a student with DeepSpeed."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from training.replay import Example
from training.student import Student

WARM_UP_STEPS = 20
AVERAGING = 0.98


def _deepspeed() -> Any:
    """DeepSpeed on its CPU accelerator, as the only rank, listening on loopback alone."""
    os.environ.update(
        DS_ACCELERATOR="cpu", LOCAL_RANK="0", RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo"
    )
    if not distributed.is_initialized():
        store = distributed.HashStore()  # type: ignore[attr-defined]
        distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    import deepspeed

    # Otherwise it compiles a shared-memory all-reduce at start, which one rank has no use for.
    deepspeed.ops.__compatible_ops__.clear()
    return deepspeed


class Distiller:
    """The rate is constant, as traffic never ends. Candidates are a running average of the
    weights, which stands in for the decay that a finite run would end with."""

    def __init__(self, student: Student, learning_rate: float) -> None:
        self.student, self._steps = student, 0
        self._average = [weight.detach().clone() for weight in student.weights]
        optimiser = torch.optim.AdamW(
            student.parameters(), learning_rate, (0.9, 0.95), weight_decay=0, fused=True
        )
        self._engine, *_ = _deepspeed().initialize(
            model=student,
            optimizer=optimiser,
            lr_scheduler=torch.optim.lr_scheduler.LinearLR(optimiser, 0.05, 1, WARM_UP_STEPS),
            config={"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 1.0},
        )
        self._engine.enable_backward_allreduce = False  # two copies of every gradient, for one rank

    def step(self, examples: Sequence[Example]) -> float:
        loss = self._engine(examples)
        if not loss.isfinite():
            raise FloatingPointError("the training loss is not finite")
        self._engine.backward(loss)
        self._engine.step()
        self._steps += 1
        for average, weight in zip(self._average, self.student.weights, strict=True):
            average.lerp_(weight.detach(), max(1 - AVERAGING, 4 / (self._steps + 3)))
        return loss.item()

    def candidate(self) -> dict[str, Tensor]:
        return self.student.export(self._average)
