"""Deletes the versions that have learned from some tenants' traces."""

from collections.abc import Collection
from pathlib import Path

from datastore.registry.mlflow_database import purge_deleted_versions
from datastore.registry.model_registry import Registry


def erase_tenants(tenants: Collection[str], uri: str | None, home: Path, target: str) -> None:
    """Delete these tenants' versions, of every kind of drafter that the target has had.

    No trainer may be running. The next one starts from the newest version that is left.
    """
    registries = Registry(uri, home, target).for_all_drafters()
    for registry in registries:
        _delete_versions(registry, tenants)
    # A trainer that was killed may have left weights that no version names.
    remaining = [version for registry in registries for version in registry.versions()]
    registries[0].delete_weights_except(remaining)
    if uri is None:
        purge_deleted_versions(home / "mlflow")


def _delete_versions(registry: Registry, tenants: Collection[str]) -> None:
    affected = []
    successor = None
    for version in registry.versions():  # oldest first
        if not version.tenants.isdisjoint(tenants):
            affected.append(version)
        elif version.can_succeed:
            successor = version.number
    for version in affected:
        registry.reject(version.number, "a tenant was erased", successor)
        registry.delete(version)
