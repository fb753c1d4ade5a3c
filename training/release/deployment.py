"""Keeps the engine serving the version that the registry names, whoever named it."""

import logging
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from conf.errors import UserError
from datastore.registry.model_registry import (
    BY_HAND,
    CHAMPION,
    PINNED,
    REJECTED,
    RESERVE,
    Registry,
    Version,
)
from serving.core.status import DrafterAction, VersionStatus
from serving.models.draft.drafter import BadDrafterError, DrafterSpec, DrafterWeights

log = logging.getLogger(__name__)

UNKNOWN = -1


@dataclass(frozen=True, eq=False)
class ActiveVersion:
    """A version with its weights. Both are None for what its kind drafts with before training."""

    kind: str  # the name of its DrafterSpec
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


def _describe(version: Version, aliases: Mapping[str, int]) -> VersionStatus:
    fates = [alias for alias in (PINNED, CHAMPION) if aliases.get(alias) == version.number]
    fates += [tag for tag in (REJECTED, RESERVE) if tag in version.tags]
    score = version.tags.get("candidate_tokens_per_pass")
    return {
        "version": version.number,
        "kind": version.tags.get("kind", "head"),
        "time": version.created,
        "fate": fates[0] if fates else "superseded",
        "reason": version.tags.get(REJECTED) or version.tags.get(RESERVE),
        "tokens_per_pass": float(score) if score else None,
    }


class DeploymentManager:
    """Promotes and rolls back versions, in both the registry and the engine. It is thread-safe.

    `active` is replaced whole at each change, so callers detect a change by its identity.
    """

    def __init__(
        self,
        registry: Registry,
        drafter_spec: DrafterSpec,
        serve: Callable[[DrafterWeights | None], None],
        keep: int | None = None,
    ) -> None:
        """With `keep`, each new version is followed by pruning the registry to that many."""
        self._keep = keep
        self._registry = registry
        self._drafter_spec = drafter_spec
        self._serve = serve
        self._lock = threading.RLock()
        self.active = self._untrained = ActiveVersion(drafter_spec.kinds[0].name)
        self._named: int | None = None  # the version that the alias had when it was last followed
        self.pinned = False
        self.rollbacks = 0
        self.versions: list[VersionStatus] = []
        self._listed_for: object = None  # what was being served when those were listed

    def sync(self) -> None:
        """Serve the version that the registry names.

        A version that cannot be served is rejected, and loses its alias to an earlier one.
        """
        with self._lock:
            while True:
                alias, number = self._registry.serving()
                was_pinned, self.pinned = self.pinned, alias != CHAMPION
                if (alias, number) != self._listed_for:
                    self._list_versions()
                    self._listed_for = alias, number
                if number == self._named:
                    if self.pinned and not was_pinned:
                        self.redeploy()  # which ends its trial on one replica
                    return
                version = self._stand_in_for(self._registry.version(number)) if number else None
                try:
                    if version:
                        self._deploy(load_drafter(self._registry, version))
                    elif self.active.version:
                        self._serve(None)
                        self.active = replace(self._untrained)
                    self._named = number
                    served = self.active.version
                    log.info("Drafting with %s", f"version {served}" if served else "no version")
                    return
                except BadDrafterError as reason:
                    assert version is not None
                    self._refuse(version.number, reason)

    def best_of(self, kind: DrafterSpec) -> ActiveVersion:
        """Return the version to train a kind from: the active one, or else that kind's newest."""
        with self._lock:
            while kind.name != self.active.kind:
                version = self._registry.newest(kind.fingerprint)
                if version is None:
                    return ActiveVersion(kind.name)
                try:
                    weights = kind.open(load_drafter(self._registry, version))
                    return ActiveVersion(kind.name, version.number, weights)
                except BadDrafterError as reason:
                    self._refuse(version.number, reason)
            return self.active

    def promote(
        self,
        weights: Mapping[str, Tensor],
        *,
        parent: ActiveVersion,
        run: str,
        step: int,
        tags: Mapping[str, object],
        tenants: Collection[str],
        kind: DrafterSpec | None = None,
        champion: ActiveVersion | None = None,
        as_reserve: bool = False,
    ) -> ActiveVersion | None:
        """Register weights that were trained from `parent`, serve them, and make them champion.

        Do nothing and return None if `champion`, which by default is `parent`, has been replaced or
        pinned since. A reserve is only registered.
        """
        kind = kind or self._drafter_spec
        kind.check(weights)  # before they take a version's number
        drafter = DrafterWeights.of(weights, kind.fingerprint)
        with self._lock:
            self.sync()
            if self.active is not (champion or parent) or self.pinned:
                return None
            inherited = self._registry.version(parent.version).tenants if parent.version else set()
            all_tags = {
                "format": drafter.format,
                "target": drafter.target,
                "kind": kind.name,
                "parent": parent.version,
                "tenants": ",".join(sorted({*tenants, *inherited})),
                RESERVE: "slower than the champion" if as_reserve else None,
                **tags,
            }
            number = self._registry.register(run, step, drafter.weights, all_tags).number
            if not as_reserve:
                self._deploy(replace(drafter, version=number))
                # Last, so that the alias names only what an engine has accepted.
                self._named = number
                self._registry.set_alias(CHAMPION, number)
            if self._keep:
                self._registry.prune(self._keep)
            self._list_versions()
            return ActiveVersion(kind.name, number, dict(weights)) if as_reserve else self.active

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
            self._named = UNKNOWN  # a stand-in has no alias to lose
            self.sync()
            return True

    def change(self, action: DrafterAction, number: int) -> None:
        """Do what an operator asks, or raise UserError if the registry's state rules that out."""
        with self._lock:
            if number not in [version.number for version in self._registry.versions()]:
                raise UserError(f"there is no version {number}")
            serving = self._registry.serving()
            if action == "pin":
                self._registry.set_alias(PINNED, number)
            elif action == "unpin" and serving == (PINNED, number):
                self._registry.set_alias(PINNED, None)
            elif action == "unpin":
                raise UserError(f"version {number} is not pinned")
            elif serving == (CHAMPION, number):
                self._registry.reject(number, BY_HAND, self._registry.previous_version(number))
            else:
                raise UserError(f"version {number} is not being served as the champion")
            log.info("An operator has asked for: %s version %d", action, number)
            self.sync()

    def redeploy(self) -> None:
        """Send the active version to an engine that has restarted.

        A hung MLflow may be holding the lock, so this takes none, and repeats after a change.
        """
        sent = None
        while sent is not self.active:
            sent = self.active
            if sent.weights:
                kind = next(each for each in self._drafter_spec.kinds if each.name == sent.kind)
                drafter = DrafterWeights.of(sent.weights, kind.fingerprint)
                self._serve(replace(drafter, version=sent.version, pinned=self.pinned))
            else:
                self._serve(None)

    def _list_versions(self) -> None:
        aliases = self._registry.aliases()
        self.versions = [_describe(version, aliases) for version in self._registry.versions()]

    def _stand_in_for(self, version: Version) -> Version | None:
        """Return a version itself, or the newest head if it is of a sibling that is not in use."""
        if not self._drafter_spec.lacks_sibling_of(version.tags.get("target", "")):
            return version
        log.info("Drafter version %d is of a sibling that is not in use", version.number)
        return self._registry.newest(self._drafter_spec.fingerprint)

    def _refuse(self, number: int, reason: BadDrafterError) -> None:
        log.warning("Drafter version %d is refused: %s", number, reason)
        successor = self.active.version or self._registry.previous_version(number)
        self._registry.reject(number, f"refused: {reason}", successor)
        self._listed_for = None

    def _deploy(self, drafter: DrafterWeights) -> None:
        weights = self._drafter_spec.open(drafter)
        self._serve(replace(drafter, pinned=self.pinned))
        kind = self._drafter_spec.kind_of(drafter.target)
        self.active = ActiveVersion(kind.name, drafter.version, weights)
