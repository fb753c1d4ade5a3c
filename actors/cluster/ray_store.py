"""torch.distributed's store, on Ray. Its own needs a shared disk, or else an open port and DNS."""

from datetime import timedelta
from typing import Any

import ray
from torch._C._distributed_c10d import Store

from actors.cluster.placement import here, spawn, use_rays_network
from actors.cluster.store_actor import StoreActor

SECONDS = 600


class RayStore(Store):
    """Making or unpickling one also puts the process on the network where the others are."""

    def __init__(self, board: Any) -> None:
        super().__init__()
        use_rays_network()
        self._board = board

    @classmethod
    def of(cls, size: int) -> "RayStore":
        return cls(spawn(StoreActor, here(), threads=2 * size))

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return RayStore, (self._board,)

    def set(self, key: str, value: Any) -> None:
        ray.get(self._board.post.remote(key, value))

    def get(self, key: str) -> bytes:
        return self._read([key])[0]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._read(keys)

    def check(self, keys: list[str]) -> bool:
        return ray.get(self._board.read.remote(keys, 0)) is not None

    def _read(self, keys: list[str]) -> list[bytes]:
        if (found := ray.get(self._board.read.remote(keys, SECONDS))) is None:
            raise TimeoutError(f"a process has not joined its group after {SECONDS} s")
        return found
