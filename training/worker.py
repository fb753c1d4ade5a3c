"""The train step: one data-parallel rank's forward pass, backward pass and update, in DeepSpeed."""

import gc
import importlib
import logging
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch._C._distributed_c10d import HashStore, Store

from conf.gc_pause import gc_paused
from datastore.traces.features import Features
from training.data.example import Example
from training.recipes.base import Recipe, Tensors, to_device, zero_loss

WARMUP_STEPS = 20
EMA_DECAY = 0.98
BUCKET_SIZE = 1 << 22  # elements in one collective; DeepSpeed's own default takes 2 GB
COLLECTIVE_TIMEOUT = timedelta(minutes=10)  # for a worker that hangs

# A drafter in training, under the keys below. Checkpoints store these keys. The tensors are whole,
# never shards, so any number of workers can resume from them.
StateDict = dict[str, Tensors]
TRAINABLE = "trained"
FROZEN = "fixed"
EMA = "average"  # this and Adam's moments are absent before the first step
MOMENTS = ("exp_avg", "exp_avg_sq")


class DrafterModule(nn.Module):
    """A recipe's trainable tensors and its loss, as the module that DeepSpeed wraps."""

    def __init__(self, recipe: Recipe, trainable: Tensors) -> None:
        super().__init__()
        self._recipe = recipe
        self._names = sorted(trainable)
        self._weights = nn.ParameterList(
            trainable[name].to(recipe.device, copy=True) for name in self._names
        )

    def weights(self) -> dict[str, Tensor]:
        return dict(zip(self._names, self._weights, strict=True))

    def forward(self, frozen: Tensors, batch: Sequence[Example]) -> Tensor:
        if not batch:
            return zero_loss(self.weights())
        batch = [example.to(self._recipe.device) for example in batch]
        with self._recipe.on_device():
            return self._recipe.loss(self.weights(), frozen, batch)


class TrainWorker:
    """Holds one rank's copy of the drafter and its optimiser. All ranks make the same calls.

    The learning rate is constant after its warm-up, as traffic never ends. Candidates are an
    exponential moving average (EMA) of the weights, which stands in for the decay that a finite
    run would end with.
    """

    def __init__(self, recipe: Recipe, features: Features | None = None) -> None:
        """It reads from `features` those that a batch comes without."""
        self.steps = 0
        self._features = features
        self.frozen: Tensors = {}
        self._recipe = recipe
        self._device = recipe.device
        self._engine: Any = None  # DeepSpeed's, from `load_state_dict` on
        self._ema: dict[str, Tensor] = {}  # on rank 0 only

    def init_distributed(self, rank: int, world_size: int, store: Store | None) -> None:
        """Join the process group. A process can join only one in its life."""
        self._rank = rank
        self._world_size = world_size
        self._store = store  # torch would let go of a store that is written in Python
        os.environ.update(
            DS_ACCELERATOR=self._device,
            LOCAL_RANK="0",  # Ray shows each worker only its own GPU
            RANK=str(rank),
            WORLD_SIZE=str(world_size),
        )
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        if world_size == 1:  # it talks to nobody, so NCCL is not to listen on a public interface
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        if not distributed.is_initialized():
            distributed.init_process_group(
                "nccl" if self._device == "cuda" else "gloo",
                store=store or HashStore(),
                rank=rank,
                world_size=world_size,
                timeout=COLLECTIVE_TIMEOUT,
            )

    def train_step(self, batch: Sequence[Example], total_positions: int, threads: int) -> float:
        """Take one optimiser step, and return the mean loss over every rank's batch.

        `total_positions` counts the positions in all of those batches.
        """
        torch.set_num_threads(threads)
        batch = [whole for example in batch if (whole := self._with_features(example))]
        loss = self._engine(self._frozen_on_device, batch) / total_positions
        mean_loss = loss.detach().clone()
        distributed.all_reduce(mean_loss)
        if not mean_loss.isfinite():
            raise FloatingPointError("the training loss is not finite")
        self.steps += 1
        learning_rate = self._recipe.config.learning_rate * min(self.steps / WARMUP_STEPS, 1)
        self._update(loss * self._world_size, learning_rate)  # DeepSpeed averages over the ranks
        self._update_ema()
        return mean_loss.item()

    def candidate(self) -> dict[str, Tensor]:
        """Return the EMA weights, as a version would hold them. Only rank 0 has them."""
        return self._recipe.weights(to_device(self._ema, "cpu"), self.frozen)

    def set_frozen(self, frozen: Tensors) -> None:
        self.frozen = frozen
        self._frozen_on_device = to_device(frozen, self._device)

    def state_dict(self) -> StateDict:
        """Gather a checkpoint, after at least one step. Only rank 0 gets it, but all must call."""
        weights = self._weights()
        state: StateDict = {
            key: {name: self._get_moment(weight, key) for name, weight in weights.items()}
            for key in MOMENTS
        }
        if self._rank != 0:
            return {}
        state[TRAINABLE] = {name: weight.detach() for name, weight in weights.items()}
        state[EMA] = self._ema
        on_host = {key: to_device(tensors, "cpu") for key, tensors in state.items()}
        return {FROZEN: self.frozen, **on_host}

    def load_state_dict(self, state: StateDict, steps: int, zero_stage: int) -> None:
        """Train from this state from now on, with a new optimiser."""
        if self._engine is not None:
            self._engine = None
            self._ema = {}
            del self._optimizer
            gc.collect()  # DeepSpeed's engine is a cycle, and holds four copies of the weights
        self.steps = steps
        self._zero_stage = zero_stage
        self.set_frozen(state[FROZEN])
        self._build_engine(DrafterModule(self._recipe, state[TRAINABLE]))
        if self._rank == 0:
            ema = state.get(EMA, state[TRAINABLE])
            self._ema = {name: ema[name].to(self._device, copy=True) for name in self._weights()}
        if MOMENTS[0] in state:
            self._load_moments(state)

    def _build_engine(self, module: DrafterModule) -> None:
        deepspeed = _deepspeed()
        self._optimizer = torch.optim.AdamW(
            module.parameters(), lr=0, betas=(0.9, 0.95), weight_decay=0, fused=True
        )
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 1.0,
            "zero_optimization": {
                "stage": self._zero_stage,
                "reduce_bucket_size": BUCKET_SIZE,
                "allgather_bucket_size": BUCKET_SIZE,
            },
        }
        self._engine, *_ = deepspeed.initialize(
            model=module, optimizer=self._optimizer, config=config
        )
        if self._world_size == 1:
            self._engine.enable_backward_allreduce = False  # it would copy every gradient twice

    def _weights(self) -> dict[str, Tensor]:
        return self._engine.module.weights()

    def _with_features(self, example: Example) -> Example | None:
        """Read an example's features if it lacks them. Return None if they have been evicted."""
        if example.features.shape[1] or not self._recipe.reads_features:
            return example
        assert self._features
        features = self._features.get(example.trace.id)
        if features is None:
            return None
        return replace(example, features=features[: len(example.features)])

    def _update(self, loss: Tensor, learning_rate: float) -> None:
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._engine.backward(loss)
        self._engine.step()

    def _update_ema(self) -> None:
        weights = self._weights()
        rate = max(1 - EMA_DECAY, 4 / (self.steps + 3))  # it soon forgets the initial weights
        for name, average in self._ema.items():
            average.lerp_(weights[name].detach(), rate)

    def _get_moment(self, weight: Tensor, key: str) -> Tensor:
        if self._zero_stage:
            return _deepspeed().utils.safe_get_full_optimizer_state(weight, key)
        if weight not in self._optimizer.state:  # it has had no gradient
            return torch.zeros_like(weight)
        return self._optimizer.state[weight][key]

    def _load_moments(self, state: StateDict) -> None:
        self._update(self._engine({}, []), learning_rate=0)  # the moments exist only after a step
        for name, weight in self._weights().items():
            for key in MOMENTS:
                moment = state[key][name].to(self._device)
                if self._zero_stage:
                    _deepspeed().utils.safe_set_full_optimizer_state(weight, moment, key)
                else:
                    self._optimizer.state[weight][key].copy_(moment)
        for parameter_state in self._optimizer.state.values():
            parameter_state["step"].fill_(self.steps)


@cache
def _deepspeed() -> Any:
    """Import DeepSpeed, quietly. That takes seconds, so it waits until there is work for it."""
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    warnings.filterwarnings("ignore", ".*all_gather_into_tensor", FutureWarning)  # ZeRO's own call
    with gc_paused():
        import deepspeed

        importlib.import_module("torch._dynamo")  # the first optimiser would import it

    # Otherwise it compiles a shared-memory all-reduce at start, which needs ninja and a compiler.
    deepspeed.ops.__compatible_ops__.clear()
    return deepspeed
