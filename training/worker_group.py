"""Data parallelism: makes each call on every training worker. Rank 0 is in this process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Concatenate, ParamSpec, Protocol, TypeVar

import torch
from torch._C._distributed_c10d import Store

from conf.schema import TrainConfig
from serving.models.draft.drafter import DrafterSpec
from training.data.example import Example
from training.recipes.base import Recipe, Tensors
from training.worker import StateDict, TrainWorker

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")

Wait = Callable[[], object]  # blocks until a remote call has ended, and raises if it failed


class WorkerHandle(Protocol):
    """A process that holds a `TrainWorker`. Calls return at once, and run there in order."""

    def create(self, drafter_spec: DrafterSpec, config: TrainConfig, device: str) -> Wait:
        """Build the worker."""

    def submit(
        self,
        method: Callable[Concatenate[TrainWorker, P], object],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Wait:
        """Call one of `TrainWorker`'s methods on it."""


@dataclass(frozen=True)
class RemoteWorkers:
    """The ranks from 1 on, and the torch.distributed store through which all ranks meet."""

    handles: Sequence[WorkerHandle] = ()
    store: Store | None = None


NO_REMOTE_WORKERS = RemoteWorkers()


class WorkerGroupError(Exception):
    """The workers are out of step. A process joins only one group, so all must be restarted."""


class WorkerGroup:
    """Tokens, labels and state travel in the calls. A remote worker reads its own features."""

    def __init__(self, recipe: Recipe, remote: RemoteWorkers = NO_REMOTE_WORKERS) -> None:
        self.rank0 = TrainWorker(recipe)
        self.world_size = 1 + len(remote.handles)
        self._handles = remote.handles
        # This finds a worker that is already dead, for which joining would wait a long time.
        with self._remote_calls() as pending:
            for handle in self._handles:
                wait = handle.create(recipe.drafter_spec, recipe.given_config, recipe.device)
                pending.append(wait)
        ranks = range(self.world_size)
        self._scatter(TrainWorker.init_distributed, ranks, self.world_size, remote.store)

    def train_step(self, batches: Sequence[Sequence[Example]]) -> float:
        """Take one step on a batch for each rank, none of them empty. Return the mean loss."""
        positions = sum(example.size for batch in batches for example in batch)
        threads = max(torch.get_num_threads() // self.world_size, 1)
        return self._scatter(TrainWorker.train_step, batches, positions, threads)

    def set_frozen(self, frozen: Tensors) -> None:
        self._broadcast(TrainWorker.set_frozen, frozen)

    def state_dict(self) -> StateDict:
        return self._broadcast(TrainWorker.state_dict)

    def load_state_dict(self, state: StateDict, steps: int = 0, zero_stage: int = 0) -> None:
        if self.world_size == 1:
            zero_stage = 0  # there is nothing to shard over
        self._broadcast(TrainWorker.load_state_dict, state, steps, zero_stage)

    def _broadcast(
        self, method: Callable[Concatenate[TrainWorker, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Call a method on every rank with the same arguments. Return rank 0's result."""
        with self._remote_calls() as pending:
            for handle in self._handles:
                pending.append(handle.submit(method, *args, **kwargs))
            return method(self.rank0, *args, **kwargs)

    def _scatter(
        self,
        method: Callable[Concatenate[TrainWorker, T, P], R],
        per_rank: Sequence[T],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        """Like `_broadcast`, but each rank's first argument is its own item of `per_rank`."""
        with self._remote_calls() as pending:
            for handle, item in zip(self._handles, per_rank[1:], strict=True):
                pending.append(handle.submit(method, item, *args, **kwargs))
            return method(self.rank0, per_rank[0], *args, **kwargs)

    @contextmanager
    def _remote_calls(self) -> Iterator[list[Wait]]:
        """Collect remote calls, and wait for them at the end. Any rank's failure fails them all."""
        pending: list[Wait] = []
        try:
            yield pending
            for wait in pending:
                wait()
        except FloatingPointError:
            raise  # all ranks raise this together, so they are still in step
        except Exception as error:
            if self.world_size == 1:
                raise
            reason = str(error).partition("\n")[0]
            raise WorkerGroupError(f"a training worker failed: {reason}") from error
