"""Keeps the engine serving the version that the registry names, whoever named it."""

import logging
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from datastore.registry.model_registry import CHAMPION, Registry, Version
from serving.models.draft.drafter import BadDrafterError, Blueprint, Drafter

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Reign:
    version: int | None = None
    weights: dict[str, Tensor] | None = None


def load_drafter(registry: Registry, version: Version) -> Drafter:
    tags = version.tags
    if not {"artifact", "target"} <= tags.keys() or not tags.get("format", "").isdigit():
        raise BadDrafterError("draftloop did not register it")
    try:
        weights = registry.weights(version)
    except FileNotFoundError:
        raise BadDrafterError("its file is missing") from None
    return Drafter(weights, tags["target"], version.number, int(tags["format"]))


class Champion:
    """Safe on any thread. `reign` is replaced whole at each change, so identity tells of one."""

    def __init__(
        self, registry: Registry, blueprint: Blueprint, serve: Callable[[Drafter | None], None]
    ) -> None:
        self._registry, self._blueprint, self._serve = registry, blueprint, serve
        self._lock = threading.RLock()
        self.reign = Reign()
        self.pinned, self.rollbacks = False, 0

    def reseat(self) -> None:
        """For a new engine. It waits for no lock, as a hung MLflow may be holding that."""
        served = None
        while served is not self.reign:
            served = self.reign
            drafter = served.weights and Drafter.of(served.weights, self._blueprint.fingerprint)
            self._serve(replace(drafter, version=served.version) if drafter else None)

    def follow(self) -> None:
        """A version that cannot be served is rejected, and its alias taken back."""
        with self._lock:
            while True:
                alias, number = self._registry.serving()
                self.pinned = alias != CHAMPION
                if number == self.reign.version:
                    return None
                if number is None:
                    self._serve(None)
                    self.reign = Reign()
                    return None
                try:
                    return self._adopt(load_drafter(self._registry, self._registry.version(number)))
                except BadDrafterError as reason:
                    log.warning("Drafter version %d is refused: %s", number, reason)
                    back = self.reign.version or self._registry.before(number)
                    self._registry.reject(number, f"refused: {reason}", back)

    def promote(
        self,
        weights: Mapping[str, Tensor],
        beaten: Reign,
        run: str,
        step: int,
        tags: Mapping[str, object],
        tenants: Collection[str],
    ) -> Reign | None:
        """None if the one that it beat has been replaced or pinned since."""
        self._blueprint.check(weights)  # before it takes a version's number
        drafter = Drafter.of(weights, self._blueprint.fingerprint)
        with self._lock:
            self.follow()
            if self.reign is not beaten or self.pinned:
                return None
            own = {"format": drafter.format, "target": drafter.target, "parent": beaten.version}
            inherited = self._registry.version(beaten.version).tenants if beaten.version else set()
            own["tenants"] = ",".join(sorted({*tenants, *inherited}))
            number = self._registry.register(run, step, drafter.weights, {**own, **tags}).number
            self._adopt(replace(drafter, version=number))
            # Last: the alias names only what an engine has accepted.
            self._registry.set_alias(CHAMPION, number)
            return self.reign

    def depose(self, reign: Reign, reason: str, successor: int | None) -> bool:
        with self._lock:
            self.follow()
            if self.reign is not reign or not reign.version or self.pinned:
                return False
            log.warning("Drafter version %d is rolled back: %s", reign.version, reason)
            self._registry.reject(reign.version, reason, successor)
            self.rollbacks += 1
            self.follow()
            return True

    def _adopt(self, drafter: Drafter) -> None:
        weights = self._blueprint.open(drafter)
        self._serve(drafter)
        self.reign = Reign(drafter.version, weights)
