"""What the trainer needs from whoever runs it."""

from dataclasses import dataclass
from typing import Protocol

from conf.schema import DraftConfig
from serving.core.outputs import BackgroundOutput
from serving.core.request import Request
from serving.core.status import DrafterStatus, TunerStatus
from serving.models.draft.drafter import DrafterWeights
from training.state_store import TrainerStateStore
from training.worker_group import NO_REMOTE_WORKERS, RemoteWorkers

NO_INDEXES = DraftConfig(sources=())


class Engine(Protocol):
    """The serving engine, as the trainer sees it."""

    def serve(self, drafter: DrafterWeights | None) -> None:
        """Draft with these weights from now on, or with no trained drafter."""

    def drafter_status(self) -> DrafterStatus:
        """Report which version is being served, and how well it has drafted."""

    def tuner_status(self) -> TunerStatus | None:
        """Report what passes cost, or None if that is not known."""

    def run_background(self, requests: list[Request]) -> list[BackgroundOutput | None] | None:
        """Run requests behind the clients'. Return None if they have not ended: ask again."""

    def keep_features(self, trace_ids: list[str]) -> None:
        """See that the home has these traces' features, if an engine holds them elsewhere."""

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
    draft: DraftConfig = NO_INDEXES  # tells which indexes draft beside the drafter
    target_name: str = ""  # for MLflow
    for_export: bool = False  # to another server, where the kind that is slower here may be faster
