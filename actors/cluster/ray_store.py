"""A torch.distributed store that is held by a Ray actor.

The stores that come with torch need a shared disk, or else an open port and DNS.
"""

import os
from dataclasses import replace
from datetime import timedelta
from typing import Any, Self

import psutil
import ray
from torch._C._distributed_c10d import Store

from actors.cluster.placement import here
from actors.cluster.store_actor import StoreActor
from actors.rpc import ActorHandle, spawn

JOIN_SECONDS = 600


class RayStore(Store):
    """Where the processes of a group exchange their addresses.

    Making or unpickling one also points this process's gloo and NCCL at Ray's network.
    """

    def __init__(self, actor: ActorHandle[StoreActor]) -> None:
        super().__init__()
        _select_network_interface()
        self._actor = actor

    @classmethod
    def create(cls, world_size: int) -> Self:
        """Start an empty store, with enough threads for every process to wait on it at once."""
        return cls(spawn(StoreActor, replace(here(), max_concurrency=2 * world_size)))

    def __reduce__(self) -> tuple[type, tuple[ActorHandle[StoreActor]]]:
        return RayStore, (self._actor,)

    def set(self, key: str, value: Any) -> None:
        self._actor.call(StoreActor.put, key, value).result()

    def get(self, key: str) -> bytes:
        return self._wait_for_values([key])[0]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._wait_for_values(keys)

    def check(self, keys: list[str]) -> bool:
        return self._actor.call(StoreActor.get, keys, timeout=0).result() is not None

    def _wait_for_values(self, keys: list[str]) -> list[bytes]:
        values = self._actor.call(StoreActor.get, keys, timeout=JOIN_SECONDS).result()
        if values is None:
            raise TimeoutError(f"a process has not joined its group after {JOIN_SECONDS} s")
        return values


def _select_network_interface() -> None:
    """Make gloo and NCCL use the interface that Ray does, which in a private Ray is loopback.

    By themselves they would go by the host's name.
    """
    node_address = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == node_address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
