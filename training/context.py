"""What the trainer is given by whoever runs it."""

from dataclasses import dataclass
from typing import Any, Protocol

from serving.models.draft.drafter import Drafter
from training.optim.worker_group import ALONE, Peers
from training.state_store import Desk


class Engine(Protocol):
    def serve(self, drafter: Drafter | None) -> None: ...

    def live(self) -> dict[str, Any]:
        """The `drafter` part of its status."""

    def idle_seconds(self) -> float: ...


@dataclass(frozen=True)
class Post:
    """Where the trainer works."""

    desk: Desk
    peers: Peers = ALONE
    device: str = "cpu"
    own_device: bool = False  # then it never gives way to requests
    cores: int | None = None
