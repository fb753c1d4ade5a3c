"""Runs a distiller on every worker in step. The first worker is this process."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from conf.schema import TrainConfig
from serving.models.draft.drafter import DrafterSpec
from training.data.replay_buffer import Example
from training.recipes.base import Recipe, Tensors, build_recipe
from training.worker import Distiller, State, join

# Starts a call to one of a Worker's methods in another process, and returns what waits for it.
Peer = Callable[..., Callable[[], object]]


@dataclass(frozen=True)
class Peers:
    """The workers after the first, and the store of torch.distributed through which all meet."""

    calls: Sequence[Peer]
    rendezvous: Any


ALONE = Peers((), None)


class WorkerGroupError(Exception):
    """The workers are out of step. A process joins only one group, so all must start anew."""


class Worker:
    distiller: Distiller

    def __init__(self, recipe: Recipe | None = None) -> None:
        self._recipe = recipe

    def enrol(self, drafter_spec: DrafterSpec, config: TrainConfig, device: str) -> None:
        self._recipe = self._recipe or build_recipe(drafter_spec, config, device)

    def join(self, rank: int, size: int, rendezvous: Any) -> None:
        assert self._recipe is not None
        self._meeting = rendezvous  # torch would let go of a store that is written in Python
        join(rank, size, rendezvous, self._recipe.device)

    def begin(self, state: State, steps: int, zero: int) -> None:
        assert self._recipe is not None
        if "distiller" in vars(self):
            del self.distiller
            gc.collect()  # DeepSpeed's engine is a cycle, and holds four copies of the weights
        self.distiller = Distiller(self._recipe, state, steps, zero)

    def revise(self, fixed: Tensors) -> None:
        self.distiller.revise(fixed)

    def step(self, examples: Sequence[Example], positions: int, threads: int) -> float:
        torch.set_num_threads(threads)
        return self.distiller.step(examples, positions)

    def state(self) -> State | None:
        return self.distiller.state()


class WorkerGroup:
    """Examples and state travel in the calls, so the other workers need no store and no home."""

    def __init__(self, recipe: Recipe, peers: Peers = ALONE) -> None:
        self._own, self._peers, self.size = Worker(recipe), peers.calls, 1 + len(peers.calls)
        # Apart from joining, which would wait a long time for a worker that is already dead.
        self._call("enrol", [(recipe.drafter_spec, recipe.config, recipe.device)] * self.size)
        self._call("join", [(rank, self.size, peers.rendezvous) for rank in range(self.size)])

    @property
    def distiller(self) -> Distiller:
        return self._own.distiller

    def begin(self, state: State, steps: int = 0, zero: int = 0) -> None:
        """`zero` is the ZeRO stage, which one worker has no use for."""
        self._call("begin", [(state, steps, zero if self._peers else 0)] * self.size)

    def revise(self, fixed: Tensors) -> None:
        self._call("revise", [(fixed,)] * self.size)

    def step(self, batches: Sequence[Sequence[Example]]) -> float:
        """One batch for each worker, none of them empty."""
        positions = sum(example.size for batch in batches for example in batch)
        threads = max(torch.get_num_threads() // self.size, 1)
        return self._call("step", [(batch, positions, threads) for batch in batches])

    def state(self) -> State:
        return self._call("state", [()] * self.size)

    def _call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> Any:
        own, *others = arguments
        try:
            waits = [peer(method, *each) for peer, each in zip(self._peers, others, strict=True)]
            result = getattr(self._own, method)(*own)
            for wait in waits:
                wait()
        except Exception as error:
            if not self._peers or isinstance(error, FloatingPointError):  # all raise that together
                raise
            reason = str(error).partition("\n")[0]
            raise WorkerGroupError(f"a training worker failed: {reason}") from error
        return result
