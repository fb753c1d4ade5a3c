"""One worker's part in optimising a drafter with DeepSpeed. All workers make the same calls."""

import logging
import os
import warnings
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import Tensor, distributed, nn

from training.data.replay_buffer import Example
from training.recipes.base import Recipe, Tensors, moved

WARM_UP_STEPS = 20
AVERAGING = 0.98
MOMENTS = ("exp_avg", "exp_avg_sq")
BUCKET = 1 << 22  # numbers in one exchange; DeepSpeed's own default takes 2 GB
PATIENCE = timedelta(minutes=10)  # for a worker that hangs

# A drafter in training. "trained" and "fixed" are its course's. A checkpoint also has "average"
# and the MOMENTS. They are whole tensors, so any number of workers can take them up.
State = dict[str, Tensors]


def join(rank: int, size: int, rendezvous: Any, device: str) -> None:
    """Once in a process's life. Ray shows each worker only its own GPU."""
    os.environ.update(DS_ACCELERATOR=device, LOCAL_RANK="0", RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if not distributed.is_initialized():
        stores: Any = distributed
        store, backend = rendezvous or stores.HashStore(), "nccl" if device == "cuda" else "gloo"
        distributed.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=PATIENCE
        )


@cache
def _deepspeed() -> Any:
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    warnings.filterwarnings("ignore", ".*all_gather_into_tensor", FutureWarning)  # ZeRO's own call
    import deepspeed

    # Otherwise it compiles a shared-memory all-reduce at start, which needs ninja and a compiler.
    deepspeed.ops.__compatible_ops__.clear()
    return deepspeed


class Student(nn.Module):
    def __init__(self, recipe: Recipe, trained: Tensors) -> None:
        super().__init__()
        self._recipe, self.names = recipe, sorted(trained)
        self.weights = nn.ParameterList(
            trained[name].to(recipe.device, copy=True) for name in self.names
        )

    def named(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.names, tensors, strict=True))

    def forward(self, fixed: Tensors, examples: Sequence[Example]) -> Tensor:
        if not examples:
            return torch.stack([weight.sum() for weight in self.weights]).sum() * 0
        examples = [example.to(self._recipe.device) for example in examples]
        with self._recipe.on_device():
            return self._recipe.loss(self.named(list(self.weights)), fixed, examples)


class Distiller:
    """The rate is constant, as traffic never ends. Candidates are a running average of the
    weights, which stands in for the decay that a finite run would end with."""

    def __init__(self, recipe: Recipe, state: State, steps: int, zero: int) -> None:
        self.steps, self._rate, self._device = steps, recipe.config.learning_rate, recipe.device
        self.revise(state["fixed"])
        self._student = student = Student(recipe, state["trained"])
        self._size, self._first = distributed.get_world_size(), distributed.get_rank() == 0
        self._zero = zero
        start = state.get("average", state["trained"])
        self._average = [start[n].to(self._device, copy=True) for n in student.names if self._first]
        self._optimiser = torch.optim.AdamW(
            student.parameters(), 0, (0.9, 0.95), weight_decay=0, fused=True
        )
        sharding = {
            "stage": self._zero,
            "reduce_bucket_size": BUCKET,
            "allgather_bucket_size": BUCKET,
        }
        self._engine, *_ = _deepspeed().initialize(
            model=student,
            optimizer=self._optimiser,
            config={
                "train_micro_batch_size_per_gpu": 1,
                "gradient_clipping": 1.0,
                "zero_optimization": sharding,
            },
        )
        if self._size == 1:
            self._engine.enable_backward_allreduce = False  # two copies of every gradient
        if MOMENTS[0] in state:
            self._restore(state)

    def step(self, examples: Sequence[Example], positions: int) -> float:
        """Returns the mean loss. `positions` counts those of every worker's examples."""
        loss = self._engine(self._fixed_on_device, examples) / positions
        distributed.all_reduce(total := loss.detach().clone())
        if not total.isfinite():
            raise FloatingPointError("the training loss is not finite")
        self.steps += 1
        self._descend(loss * self._size, self._rate * min(self.steps / WARM_UP_STEPS, 1))
        for average, weight in zip(self._average, self._student.weights, strict=False):
            average.lerp_(weight.detach(), max(1 - AVERAGING, 4 / (self.steps + 3)))
        return total.item()

    def revise(self, fixed: Tensors) -> None:
        self.fixed, self._fixed_on_device = fixed, moved(fixed, self._device)

    def average(self) -> Tensors:
        """Only the first worker has it."""
        return moved(self._student.named(self._average), "cpu")

    def state(self) -> State | None:
        """After a step. Every worker helps to gather it, and the first returns it."""
        weights, named = list(self._student.weights), self._student.named
        gather = _deepspeed().utils.safe_get_full_optimizer_state
        moments: State = {
            key: named(
                [gather(w, key) if self._zero else self._optimiser.state[w][key] for w in weights]
            )
            for key in MOMENTS
        }
        if not self._first:
            return None
        moments["trained"] = named([weight.detach() for weight in weights])
        on_host = {key: moved(tensors, "cpu") for key, tensors in moments.items()}
        return {"fixed": self.fixed, "average": self.average(), **on_host}

    def _descend(self, loss: Tensor, rate: float) -> None:
        self._optimiser.param_groups[0]["lr"] = rate
        self._engine.backward(loss)
        self._engine.step()

    def _restore(self, state: State) -> None:
        self._descend(self._engine({}, []), 0)  # the moments exist only after a step
        for name, weight in self._student.named(list(self._student.weights)).items():
            for key in MOMENTS:
                moment = state[key][name].to(self._device)
                if self._zero:
                    _deepspeed().utils.safe_set_full_optimizer_state(weight, moment, key)
                else:
                    self._optimiser.state[weight][key].copy_(moment)
        for own in self._optimiser.state.values():
            own["step"].fill_(self.steps)
