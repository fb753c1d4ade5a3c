"""The calls that one engine and a set of replicas both answer."""

from typing import Protocol

from serving.core.status import EngineReport, StorageStatus
from serving.models.draft.drafter import DrafterWeights


class EngineControl(Protocol):
    """What the trainer and the command ask of an EngineActor or a ReplicaCoordinator."""

    def swap(self, drafter: DrafterWeights | None) -> object:
        """Draft with this version from now on, or with no trained drafter."""

    def idle_seconds(self) -> float:
        """Return the time since the last step, which is 0 while there are requests."""

    def report(self) -> EngineReport:
        """Return the figures for the status. This waits for the end of a step."""

    def storage_status(self, timeout: float) -> StorageStatus:
        """Return the state of the trace store and of home, waiting only so long for the store."""

    def save(self) -> None:
        """Write out the queued traces, the indexes and the tuner's state."""

    def erase(self, tenants: list[str]) -> None:
        """Remove the tenants from the caches, the indexes and the trace store.

        The drafter goes too. The trainer brings one back once it knows which versions may stay.
        """

    def pid(self) -> int | None:
        """Return the id of the process that holds the model, or None if several do."""
