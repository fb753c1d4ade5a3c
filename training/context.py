"""What the trainer needs from whoever runs it."""

from dataclasses import dataclass
from typing import Protocol

from serving.core.status import DrafterStatus
from serving.models.draft.drafter import DrafterWeights
from training.state_store import TrainerStateStore
from training.worker_group import NO_REMOTE_WORKERS, RemoteWorkers


class Engine(Protocol):
    """The serving engine, as the trainer sees it."""

    def serve(self, drafter: DrafterWeights | None) -> None:
        """Draft with these weights from now on, or with no trained drafter."""

    def drafter_status(self) -> DrafterStatus:
        """Report which version is being served, and how well it has drafted."""

    def idle_seconds(self) -> float:
        """Return the time since the engine last had a request to work on."""


@dataclass(frozen=True)
class TrainerContext:
    """The files, processes and hardware that the trainer works with."""

    state_store: TrainerStateStore
    remote_workers: RemoteWorkers = NO_REMOTE_WORKERS
    device: str = "cpu"
    own_device: bool = False  # if so, training never gives way to requests
    cores: int | None = None
