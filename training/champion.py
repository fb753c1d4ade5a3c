"""The drafter being served, and its replacement by a candidate that has passed the gate."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import Tensor

from datastore.registry import Registry
from serving.models.checkpoint import Checkpoint
from serving.models.head import Drafter


class Champion:
    def __init__(
        self, registry: Registry, checkpoint: Checkpoint, serve: Callable[[Drafter], None]
    ) -> None:
        self._registry, self._checkpoint, self._serve = registry, checkpoint, serve
        self.weights: dict[str, Tensor] | None = None
        self.version: int | None = None

    def restore(self) -> None:
        """Serves the registry's champion, if it has one."""
        if version := self._registry.champion():
            weights, tags = self._registry.weights(version), version.tags
            self._adopt(Drafter(weights, tags["target"], version.number, int(tags["format"])))

    def promote(
        self, weights: Mapping[str, Tensor], run: str, step: int, scores: Mapping[str, float]
    ) -> None:
        drafter = Drafter.of(weights, self._checkpoint.fingerprint)
        drafter.tensors(self._checkpoint.spec, self._checkpoint.fingerprint)
        tags = {
            "format": drafter.format,
            "target": drafter.target,
            "parent": self.version,
            **scores,
        }
        version = self._registry.register(run, step, drafter.weights, tags)
        self._adopt(replace(drafter, version=version.number))
        self._registry.crown(version)  # last: the alias names only what an engine has accepted

    def _adopt(self, drafter: Drafter) -> None:
        weights = drafter.tensors(self._checkpoint.spec, self._checkpoint.fingerprint)
        self._serve(drafter)
        self.weights, self.version = weights, drafter.version
