"""Keeps the engine serving the version that the registry names, whoever named it."""

import logging
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from datastore.registry.model_registry import CHAMPION, Registry, Version
from serving.models.draft.drafter import BadDrafterError, DrafterSpec, DrafterWeights

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ActiveVersion:
    version: int | None = None
    weights: dict[str, Tensor] | None = None


def load_drafter(registry: Registry, version: Version) -> DrafterWeights:
    tags = version.tags
    if not {"artifact", "target"} <= tags.keys() or not tags.get("format", "").isdigit():
        raise BadDrafterError("draftloop did not register it")
    try:
        weights = registry.weights(version)
    except FileNotFoundError:
        raise BadDrafterError("its file is missing") from None
    return DrafterWeights(weights, tags["target"], version.number, int(tags["format"]))


class DeploymentManager:
    """Safe on any thread. `reign` is replaced whole at each change, so identity tells of one."""

    def __init__(
        self,
        registry: Registry,
        drafter_spec: DrafterSpec,
        serve: Callable[[DrafterWeights | None], None],
    ) -> None:
        self._registry, self._drafter_spec, self._serve = registry, drafter_spec, serve
        self._lock = threading.RLock()
        self.active = ActiveVersion()
        self.pinned, self.rollbacks = False, 0

    def redeploy(self) -> None:
        """For a new engine. It waits for no lock, as a hung MLflow may be holding that."""
        served = None
        while served is not self.active:
            served = self.active
            drafter = served.weights and DrafterWeights.of(
                served.weights, self._drafter_spec.fingerprint
            )
            self._serve(replace(drafter, version=served.version) if drafter else None)

    def follow(self) -> None:
        """A version that cannot be served is rejected, and its alias taken back."""
        with self._lock:
            while True:
                alias, number = self._registry.serving()
                self.pinned = alias != CHAMPION
                if number == self.active.version:
                    return None
                if number is None:
                    self._serve(None)
                    self.active = ActiveVersion()
                    return None
                try:
                    return self._adopt(load_drafter(self._registry, self._registry.version(number)))
                except BadDrafterError as reason:
                    log.warning("Drafter version %d is refused: %s", number, reason)
                    back = self.active.version or self._registry.previous_version(number)
                    self._registry.reject(number, f"refused: {reason}", back)

    def promote(
        self,
        weights: Mapping[str, Tensor],
        beaten: ActiveVersion,
        run: str,
        step: int,
        tags: Mapping[str, object],
        tenants: Collection[str],
    ) -> ActiveVersion | None:
        """None if the one that it beat has been replaced or pinned since."""
        self._drafter_spec.check(weights)  # before it takes a version's number
        drafter = DrafterWeights.of(weights, self._drafter_spec.fingerprint)
        with self._lock:
            self.follow()
            if self.active is not beaten or self.pinned:
                return None
            own = {"format": drafter.format, "target": drafter.target, "parent": beaten.version}
            inherited = self._registry.version(beaten.version).tenants if beaten.version else set()
            own["tenants"] = ",".join(sorted({*tenants, *inherited}))
            number = self._registry.register(run, step, drafter.weights, {**own, **tags}).number
            self._adopt(replace(drafter, version=number))
            # Last: the alias names only what an engine has accepted.
            self._registry.set_alias(CHAMPION, number)
            return self.active

    def depose(self, active: ActiveVersion, reason: str, successor: int | None) -> bool:
        with self._lock:
            self.follow()
            if self.active is not active or not active.version or self.pinned:
                return False
            log.warning("Drafter version %d is rolled back: %s", active.version, reason)
            self._registry.reject(active.version, reason, successor)
            self.rollbacks += 1
            self.follow()
            return True

    def _adopt(self, drafter: DrafterWeights) -> None:
        weights = self._drafter_spec.open(drafter)
        self._serve(drafter)
        self.active = ActiveVersion(drafter.version, weights)
