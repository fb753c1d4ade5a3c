"""Copies a version to another target, which is the same model at another precision."""

from collections.abc import Collection
from dataclasses import replace

from datastore.registry.model_registry import Registry, Version
from serving.models.draft.drafter import SIBLING, DrafterSpec, DrafterWeights
from training.release.deployment import load_drafter


def read_version(source: Registry, version: Version, drafter_spec: DrafterSpec) -> DrafterWeights:
    """Read a version as a drafter for this spec. Raise BadDrafterError if it cannot be one."""
    kind = drafter_spec.kinds[0 if version.tags.get("kind") == SIBLING else -1]
    drafter = replace(load_drafter(source, version), target=kind.fingerprint, version=None)
    drafter_spec.open(drafter)
    return drafter


def import_version(
    registry: Registry, drafter: DrafterWeights, tenants: Collection[str], origin: str
) -> Version:
    """Register a drafter as the champion. Erasing any of `tenants` will delete it."""
    tags = {
        "format": drafter.format,
        "target": drafter.target,
        "kind": SIBLING if f"-{SIBLING}-" in drafter.target else None,
        "tenants": ",".join(sorted(tenants)),
        "origin": origin,
    }
    run = registry.start_run("import", {"origin": origin})
    version = registry.register(run, 0, drafter.weights, tags)
    registry.end_run(run)
    registry.set_champion(version.number)
    return version
