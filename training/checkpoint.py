"""Saves and loads the checkpoint from which a stopped or killed trainer resumes."""

import json
import logging
import time
from collections.abc import Iterable
from typing import NamedTuple

from safetensors import SafetensorError
from torch import Tensor

from conf.schema import DEFAULT_TENANT, TrainConfig
from training.state_store import TrainerStateStore
from training.worker import FROZEN, StateDict
from training.worker_group import WorkerGroup

log = logging.getLogger(__name__)

FORMAT = 1
MIN_INTERVAL_SECONDS = 60  # between two checkpoints within a round
MAX_TIME_SHARE = 0.03  # spent on writing them


class TrainState(NamedTuple):
    tensors: StateDict
    steps: int  # that the optimiser has taken
    tenants: list[str]  # whose traces the weights have learned from


class CheckpointManager:
    """Keeps one checkpoint, valid only for the champion that it descends from and the same shapes.

    Without it, nothing is lost but the steps since that champion.
    """

    def __init__(self, state_store: TrainerStateStore, config: TrainConfig, kind: str = "") -> None:
        """`kind` is as for the state store."""
        self._state_store = state_store
        self._kind = kind
        self._config = config
        self._next_save = time.monotonic() + MIN_INTERVAL_SECONDS

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next_save

    def save(self, workers: WorkerGroup, *, champion: int | None, tenants: Iterable[str]) -> None:
        """Gather the workers' state and write it. A write that fails is only logged."""
        started = time.monotonic()
        metadata = {
            "steps": str(workers.rank0.steps),
            "of": self._origin(champion),
            "tenants": ",".join(tenants),
        }
        flat = {
            f"{part}/{name}": tensor.contiguous()
            for part, tensors in workers.state_dict().items()
            for name, tensor in tensors.items()
        }
        try:
            self._state_store.write_checkpoint(flat, metadata, self._kind)
        except (OSError, SafetensorError) as error:  # a full disk need not cost the round
            log.warning("The trainer's checkpoint was not saved: %s", error)
        now = time.monotonic()
        self._next_save = now + max((now - started) / MAX_TIME_SHARE, MIN_INTERVAL_SECONDS)

    def load(self, champion: int | None) -> TrainState | None:
        """Read the checkpoint that descends from this version, if there is a sound one."""
        file = self._state_store.read_checkpoint(self._origin(champion), self._kind)
        if file is None:
            return None
        parts: dict[str, dict[str, Tensor]] = {FROZEN: {}}
        for key, tensor in file.tensors.items():
            part, _, name = key.partition("/")
            parts.setdefault(part, {})[name] = tensor
        tenants = file.metadata.get("tenants", DEFAULT_TENANT).split(",")
        return TrainState(dict(parts), int(file.metadata["steps"]), tenants)

    def discard(self) -> None:
        self._state_store.discard_checkpoint(self._kind)

    def _origin(self, champion: int | None) -> str:
        """Describe everything that a checkpoint must match to be loaded."""
        shapes = {"adapters": self._config.adapters, "lora_rank": self._config.lora_rank}
        return json.dumps({"format": FORMAT, "champion": champion, **shapes})
