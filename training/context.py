"""What the trainer is given by whoever runs it."""

from dataclasses import dataclass
from typing import Any, Protocol

from serving.models.draft.drafter import DrafterWeights
from training.state_store import TrainerStateStore
from training.worker_group import ALONE, Peers


class Engine(Protocol):
    def serve(self, drafter: DrafterWeights | None) -> None: ...

    def drafter_status(self) -> dict[str, Any]:
        """The `drafter` part of its status."""

    def idle_seconds(self) -> float: ...


@dataclass(frozen=True)
class TrainerContext:
    """Where the trainer works."""

    state_store: TrainerStateStore
    peers: Peers = ALONE
    device: str = "cpu"
    own_device: bool = False  # then it never gives way to requests
    cores: int | None = None
