"""Deletes what has been trained on some tenants' traces. No trainer may be running."""

from collections.abc import Collection
from pathlib import Path

from datastore.registry.model_registry import REJECTED, Registry


def erase_tenants(tenants: Collection[str], uri: str | None, home: Path, target: str) -> None:
    """For every kind of drafter that the target has had. The next trainer starts from the newest
    version that is left."""
    family = Registry(uri, home, target).family()
    for registry in family:
        versions = registry.versions()
        doomed = [version for version in versions if not version.tenants.isdisjoint(tenants)]
        left = [v.number for v in versions if v not in doomed and REJECTED not in v.tags]
        for version in doomed:
            registry.reject(version.number, "a tenant was erased", max(left, default=None))
            registry.delete(version)
    # A trainer that was killed may have left weights that no version names.
    named = [version for registry in family for version in registry.versions()]
    for registry in family:
        registry.delete_weights_except(named)
