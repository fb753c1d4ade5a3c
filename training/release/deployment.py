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
    """What the engine is serving. Both fields are None if that is no trained drafter."""

    version: int | None = None
    weights: dict[str, Tensor] | None = None


def load_drafter(registry: Registry, version: Version) -> DrafterWeights:
    """Download a version's weights. Raise BadDrafterError if it is not ours or they are gone."""
    tags = version.tags
    if not {"artifact", "target"} <= tags.keys() or not tags.get("format", "").isdigit():
        raise BadDrafterError("draftloop did not register it")
    try:
        weights = registry.weights(version)
    except FileNotFoundError:
        raise BadDrafterError("its file is missing") from None
    return DrafterWeights(weights, tags["target"], version.number, int(tags["format"]))


class DeploymentManager:
    """Promotes and rolls back versions, in both the registry and the engine. It is thread-safe.

    `active` is replaced whole at each change, so callers detect a change by its identity.
    """

    def __init__(
        self,
        registry: Registry,
        drafter_spec: DrafterSpec,
        serve: Callable[[DrafterWeights | None], None],
    ) -> None:
        self._registry = registry
        self._drafter_spec = drafter_spec
        self._serve = serve
        self._lock = threading.RLock()
        self.active = ActiveVersion()
        self.pinned = False
        self.rollbacks = 0

    def sync(self) -> None:
        """Serve the version that the registry names.

        A version that cannot be served is rejected, and loses its alias to an earlier one.
        """
        with self._lock:
            while True:
                alias, number = self._registry.serving()
                self.pinned = alias != CHAMPION
                if number == self.active.version:
                    return
                if number is None:
                    self._serve(None)
                    self.active = ActiveVersion()
                    return
                try:
                    self._deploy(load_drafter(self._registry, self._registry.version(number)))
                    return
                except BadDrafterError as reason:
                    log.warning("Drafter version %d is refused: %s", number, reason)
                    successor = self.active.version or self._registry.previous_version(number)
                    self._registry.reject(number, f"refused: {reason}", successor)

    def promote(
        self,
        weights: Mapping[str, Tensor],
        *,
        parent: ActiveVersion,
        run: str,
        step: int,
        tags: Mapping[str, object],
        tenants: Collection[str],
    ) -> ActiveVersion | None:
        """Register weights that have beaten `parent`, serve them, and make them the champion.

        Do nothing and return None if `parent` has been replaced or pinned since.
        """
        self._drafter_spec.check(weights)  # before they take a version's number
        drafter = DrafterWeights.of(weights, self._drafter_spec.fingerprint)
        with self._lock:
            self.sync()
            if self.active is not parent or self.pinned:
                return None
            inherited = self._registry.version(parent.version).tenants if parent.version else set()
            all_tags = {
                "format": drafter.format,
                "target": drafter.target,
                "parent": parent.version,
                "tenants": ",".join(sorted({*tenants, *inherited})),
                **tags,
            }
            number = self._registry.register(run, step, drafter.weights, all_tags).number
            self._deploy(replace(drafter, version=number))
            # Last, so that the alias names only what an engine has accepted.
            self._registry.set_alias(CHAMPION, number)
            return self.active

    def roll_back(self, active: ActiveVersion, reason: str, successor: int | None) -> bool:
        """Reject the active version and serve `successor`.

        Do nothing and return False if `active` has been replaced or pinned since.
        """
        with self._lock:
            self.sync()
            if self.active is not active or not active.version or self.pinned:
                return False
            log.warning("Drafter version %d is rolled back: %s", active.version, reason)
            self._registry.reject(active.version, reason, successor)
            self.rollbacks += 1
            self.sync()
            return True

    def redeploy(self) -> None:
        """Send the active version to an engine that has restarted.

        A hung MLflow may be holding the lock, so this takes none, and repeats after a change.
        """
        sent = None
        while sent is not self.active:
            sent = self.active
            if sent.weights:
                drafter = DrafterWeights.of(sent.weights, self._drafter_spec.fingerprint)
                self._serve(replace(drafter, version=sent.version))
            else:
                self._serve(None)

    def _deploy(self, drafter: DrafterWeights) -> None:
        weights = self._drafter_spec.open(drafter)
        self._serve(drafter)
        self.active = ActiveVersion(drafter.version, weights)
