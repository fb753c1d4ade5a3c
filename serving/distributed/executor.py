"""Keeps the ranks in step. The first one schedules, drafts and samples, and the others only repeat
its calls, each on its own twin of the object. So no two ranks can disagree on a token."""

import io
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NoReturn, TypeVar

import torch

from serving.distributed.group import RankGroup
from serving.ops.base import Backend

T = TypeVar("T")

# Starts `Ranks.copy` on another rank, and returns what waits for it.
RemoteBuilder = Callable[[int, bytes], Callable[[], object]]


class RanksOutOfSyncError(Exception):
    """A call failed part-way, so no later exchange can be trusted. All ranks must start anew."""


class TensorParallelExecutor:
    """In the arguments of a call, this object, the back end and all that `build` made stand for
    their twins."""

    def __init__(self, backend: Backend, group: RankGroup | None = None) -> None:
        self.backend, self.group = backend, group or RankGroup(None, 0, 1, torch.device("cpu"))
        self.remote_builders: Sequence[
            RemoteBuilder
        ] = ()  # the first rank has one for each of the others
        self._keys = {id(self): 0, id(backend): 1}
        self._twins: dict[int, Any] = {0: self, 1: backend}
        self._next_key, self._dropped = count(2), deque[int]()

    def build(self, recipe: Callable[..., T], *arguments: Any) -> T:
        """On every rank. Safe on any thread while steps go on, so it may not use the group."""
        if not self.remote_builders:
            return recipe(*arguments)
        key, order = next(self._next_key), self._dump((recipe, arguments))
        waits = [send(key, order) for send in self.remote_builders]
        made = recipe(*arguments)
        self._keys[id(made)] = key
        weakref.finalize(made, self._forget, id(made))
        for wait in waits:
            wait()
        return made

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """On every rank, from the engine's thread."""
        if not self.remote_builders:
            return function(*arguments)
        dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
        order = self._dump((function, arguments, dropped))
        with _all_or_none():
            self.group.send_message(order)
            return function(*arguments)

    def build_local(self, key: int, order: bytes) -> None:
        """Another rank's part in `build`."""
        recipe, arguments = self._load(order)
        self._twins[key] = recipe(*arguments)

    def worker_loop(self) -> NoReturn:
        """Another rank's part in every `call`."""
        while True:
            function, arguments, dropped = self._load(self.group.receive_message())
            for key in dropped:
                del self._twins[key]
            function(*arguments)

    def _forget(self, address: int) -> None:
        self._dropped.append(self._keys.pop(address))

    def _dump(self, content: object) -> bytes:
        pickler: Any = pickle.Pickler(file := io.BytesIO())
        pickler.persistent_id = lambda each: self._keys.get(id(each))
        pickler.dump(content)
        return file.getvalue()

    def _load(self, order: bytes) -> Any:
        unpickler: Any = pickle.Unpickler(io.BytesIO(order))
        unpickler.persistent_load = self._twins.__getitem__
        return unpickler.load()


@contextmanager
def _all_or_none() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RanksOutOfSyncError(str(error).partition("\n")[0]) from error
