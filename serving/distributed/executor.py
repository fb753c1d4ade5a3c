"""Runs the model's calls on every tensor-parallel rank.

The first rank (the driver) schedules, drafts and samples. The others only repeat its calls, each on
its own shard. So no two ranks can disagree on a token.
"""

import io
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NoReturn, TypeVar

import torch

from serving.distributed.group import RankGroup
from serving.ops.base import Backend

T = TypeVar("T")

# Starts `build_local` on another rank, and returns a function that waits for it.
RemoteBuilder = Callable[[int, bytes], Callable[[], object]]

EXECUTOR_KEY = 0
BACKEND_KEY = 1


class RanksOutOfSyncError(Exception):
    """A call failed part-way, so no later collective can be trusted. All ranks must restart."""


class TensorParallelExecutor:
    """One rank's executor. With a single rank, it just calls.

    Calls are pickled. In them, this executor, its back end and whatever `build` returned are sent
    as keys, which each rank resolves to its own counterpart of the object.
    """

    def __init__(self, backend: Backend, group: RankGroup | None = None) -> None:
        self.backend = backend
        self.group = group or RankGroup(None, 0, 1, torch.device("cpu"))
        # On the driver:
        self.remote_builders: Sequence[RemoteBuilder] = ()  # one for each other rank
        self._key_by_id = {id(self): EXECUTOR_KEY, id(backend): BACKEND_KEY}
        self._next_key = count(BACKEND_KEY + 1)
        self._freed_keys: deque[int] = deque()  # which the other ranks have yet to free
        # On the others:
        self._objects: dict[int, Any] = {EXECUTOR_KEY: self, BACKEND_KEY: backend}

    def build(self, constructor: Callable[..., T], *arguments: Any) -> T:
        """Construct an object on every rank, and return the driver's.

        This is safe on any thread while steps go on, so the constructor may use no collective.
        """
        if not self.remote_builders:
            return constructor(*arguments)
        key = next(self._next_key)
        message = self._pickle((constructor, arguments))
        waits = [start(key, message) for start in self.remote_builders]
        built = constructor(*arguments)
        self._key_by_id[id(built)] = key
        weakref.finalize(built, self._free, id(built))
        for wait in waits:
            wait()
        return built

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function on every rank, and return the driver's result. Engine's thread only."""
        if not self.remote_builders:
            return function(*arguments)
        freed_keys = [self._freed_keys.pop() for _ in range(len(self._freed_keys))]
        message = self._pickle((function, arguments, freed_keys))
        try:
            self.group.send_message(message)
            result = function(*arguments)
            self.group.check()
            return result
        except Exception as error:
            raise RanksOutOfSyncError(str(error).partition("\n")[0]) from error

    def build_local(self, key: int, message: bytes) -> None:
        """Do this rank's part in the driver's `build`."""
        constructor, arguments = self._unpickle(message)
        self._objects[key] = constructor(*arguments)

    def worker_loop(self) -> NoReturn:
        """Do this rank's part in each of the driver's calls, for ever."""
        while True:
            function, arguments, freed_keys = self._unpickle(self.group.receive_message())
            for key in freed_keys:
                del self._objects[key]
            function(*arguments)

    def _free(self, object_id: int) -> None:
        self._freed_keys.append(self._key_by_id.pop(object_id))

    def _pickle(self, content: object) -> bytes:
        file = io.BytesIO()
        pickler: Any = pickle.Pickler(file)
        pickler.persistent_id = lambda each: self._key_by_id.get(id(each))
        pickler.dump(content)
        return file.getvalue()

    def _unpickle(self, message: bytes) -> Any:
        unpickler: Any = pickle.Unpickler(io.BytesIO(message))
        unpickler.persistent_load = self._objects.__getitem__
        return unpickler.load()
