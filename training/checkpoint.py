"""The file from which a trainer that was stopped or killed goes on."""

import json
import logging
import time
from collections.abc import Callable, Iterable

from safetensors import SafetensorError
from torch import Tensor

from conf.schema import DEFAULT_TENANT, TrainConfig
from training.state_store import TrainerStateStore
from training.worker import StateDict

log = logging.getLogger(__name__)

FORMAT = 1
LEAST_SECONDS = 60  # between two of them in a round
MOST_SHARE = 0.03  # of the time, for writing them


class CheckpointManager:
    """One counts only for the champion that it descends from, and for the same shapes. Without
    it nothing is lost but the steps since that champion."""

    def __init__(self, state_store: TrainerStateStore, config: TrainConfig) -> None:
        self._state_store, self._config, self._due = (
            state_store,
            config,
            time.monotonic() + LEAST_SECONDS,
        )

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._due

    def save(
        self,
        gather: Callable[[], StateDict],
        steps: int,
        champion: int | None,
        tenants: Iterable[str],
    ) -> None:
        about = {"steps": str(steps), "of": self._origin(champion), "tenants": ",".join(tenants)}
        started = time.monotonic()
        tensors = {
            f"{part}/{name}": tensor.contiguous()
            for part, tensors in gather().items()
            for name, tensor in tensors.items()
        }
        try:
            self._state_store.write_checkpoint(tensors, about)
        except (OSError, SafetensorError) as error:  # a full disk need not cost the round
            log.warning("The trainer's checkpoint was not saved: %s", error)
        now = time.monotonic()
        self._due = now + max((now - started) / MOST_SHARE, LEAST_SECONDS)

    def load(self, champion: int | None) -> tuple[StateDict, int, list[str]] | None:
        """The state, the optimiser's steps, and the tenants that it has learned from."""
        try:
            if (found := self._state_store.read_checkpoint(self._origin(champion))) is None:
                return None
        except SafetensorError as error:
            log.warning("Training goes on from the champion: its checkpoint is damaged (%s)", error)
            return None
        tensors, about = found
        state: dict[str, dict[str, Tensor]] = {"fixed": {}}
        for key, tensor in tensors.items():
            part, _, name = key.partition("/")
            state.setdefault(part, {})[name] = tensor
        return dict(state), int(about["steps"]), about.get("tenants", DEFAULT_TENANT).split(",")

    def _origin(self, champion: int | None) -> str:
        shapes = {"adapters": self._config.adapters, "lora_rank": self._config.lora_rank}
        return json.dumps({"format": FORMAT, "champion": champion, **shapes})
