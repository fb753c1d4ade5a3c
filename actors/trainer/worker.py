"""The training workers after the first, which is the trainer's own process."""

import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import ray

from actors.cluster.placement import Place, spawn
from actors.cluster.ray_store import RayStore
from training.worker_group import Peer, Peers, Worker

log = logging.getLogger(__name__)


class WorkerActor:
    def __init__(self) -> None:
        self._worker = Worker()

    def call(self, method: str, *arguments: Any) -> None:
        try:
            getattr(self._worker, method)(*arguments)
        except FloatingPointError:
            raise
        except Exception:
            log.exception("A training worker failed")
            os._exit(1)  # so that the others fail now, and do not wait for it


def spawn_workers(count: int, place: Place) -> Peers:
    """They end with the process that hired them."""
    peers = [_peer(spawn(WorkerActor, place, threads=1)) for _ in range(count)]
    return Peers(peers, RayStore.of(count + 1) if count else None)


def _peer(actor: Any) -> Peer:
    def peer(method: str, *arguments: Any) -> Callable[[], object]:
        return partial(ray.get, actor.call.remote(method, *arguments))

    return peer
