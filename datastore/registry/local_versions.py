"""Reads the versions in a home's own MLflow database, without the seconds that its import takes."""

import sqlite3
from collections import defaultdict
from contextlib import closing
from pathlib import Path

from datastore.registry.mlflow_database import DELETED
from datastore.registry.model_registry import Version, model_name


def read_versions(home: Path, fingerprint: str) -> tuple[list[Version], dict[str, int]]:
    """Return what `Registry.versions` and `Registry.aliases` would, or raise sqlite3.Error."""
    name = model_name(fingerprint)
    uri = (home / "mlflow" / "mlflow.db").as_uri() + "?mode=ro"
    with closing(sqlite3.connect(uri, timeout=20, uri=True)) as database:
        database.execute("BEGIN")  # one snapshot
        tags: defaultdict[int, dict[str, str]] = defaultdict(dict)
        query = "SELECT version, key, value FROM model_version_tags WHERE name = ?"
        for number, key, value in database.execute(query, (name,)):
            tags[number][key] = value
        query = (
            "SELECT version, run_id, creation_time FROM model_versions"
            " WHERE name = ? AND current_stage != ? ORDER BY version"
        )
        versions = [
            Version(number, run, created / 1000, tags[number])
            for number, run, created in database.execute(query, (name, DELETED))
        ]
        query = "SELECT alias, version FROM registered_model_aliases WHERE name = ?"
        return versions, dict(database.execute(query, (name,)))
