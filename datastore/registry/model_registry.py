"""Drafter versions, training curves and benchmark results, in MLflow."""

import copy
import os
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from conf.schema import DEFAULT_TENANT, is_tracking_server
from datastore.registry.mlflow_database import own_database
from datastore.registry.weight_files import MISSING, WeightFiles

CHAMPION, PINNED = "champion", "pinned"  # aliases: the second, where it exists, is the one served
REJECTED = "rejected"  # a version's tag, holding the reason
MLFLOW_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # the trainer has its own retries
}


@dataclass(frozen=True)
class Version:
    number: int
    run_id: str
    created: float
    tags: dict[str, str]

    @property
    def tenants(self) -> set[str]:
        """Those that it or any of its ancestors learned from or was judged on."""
        return set(self.tags.get("tenants", DEFAULT_TENANT).split(",")) - {""}


class Registry:
    """One experiment and one registered model for each blueprint. A run is one trainer's life."""

    def __init__(
        self, uri: str | None, home: Path, fingerprint: str, experiment: str | None = None
    ) -> None:
        os.environ.update(MLFLOW_ENVIRONMENT)  # read on import
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")  # of silence; its own is 120
        from mlflow import MlflowClient

        folder, served = home / "mlflow", is_tracking_server(uri)
        uri = uri or own_database(folder)
        self._client = MlflowClient(uri, uri)
        self._files = WeightFiles(self._client, uri, None if served else folder / "artifacts")
        self.name = f"draftloop-{fingerprint}"
        self._experiment_name = experiment or self.name

    def start_run(self, name: str, params: Mapping[str, Any]) -> str:
        from mlflow.entities import Param

        run = self._client.create_run(self._experiment, run_name=name).info.run_id
        self._client.log_batch(
            run, params=[Param(key, str(value)) for key, value in params.items()]
        )
        return run

    def log(self, run: str, step: int, metrics: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        self._client.log_batch(
            run, [Metric(key, value, now, step) for key, value in metrics.items()]
        )

    def attach(self, run: str, file: Path) -> None:
        self._client.log_artifact(run, str(file))

    def end_run(self, run: str) -> None:
        self._client.set_terminated(run)

    def has_run(self, run: str) -> bool:
        return bool(run) and _unless_missing(self._client.get_run, run) is not None

    def register(self, run: str, step: int, weights: bytes, tags: Mapping[str, object]) -> Version:
        path = self._files.put(run, step, weights)
        if not self._registered():
            self._client.create_registered_model(self.name)
        source = f"{self._client.get_run(run).info.artifact_uri}/{path}"
        text = {key: str(value) for key, value in tags.items() if value is not None}
        text["artifact"] = path
        return _version(self._client.create_model_version(self.name, source, run, text))

    def aliases(self) -> dict[str, int]:
        model = self._registered()
        return {alias: int(number) for alias, number in model.aliases.items()} if model else {}

    def set_alias(self, alias: str, number: int | None) -> None:
        if number is not None:
            self._client.set_registered_model_alias(self.name, alias, str(number))
        elif alias in self.aliases():
            self._client.delete_registered_model_alias(self.name, alias)

    def serving(self) -> tuple[str, int | None]:
        """The alias that decides what is served, and its version."""
        aliases = self.aliases()
        alias = PINNED if PINNED in aliases else CHAMPION
        return alias, aliases.get(alias)

    def previous_version(self, number: int) -> int | None:
        """The newest earlier version that has not been rejected."""
        sound = [version.number for version in self.versions() if REJECTED not in version.tags]
        return max((each for each in sound if each < number), default=None)

    def reject(self, number: int, reason: str, successor: int | None) -> None:
        """Takes a version out of service. If it is the champion, `successor` becomes that."""
        self._client.set_model_version_tag(self.name, str(number), REJECTED, reason[:1000])
        aliases, held = self.aliases(), [version.number for version in self.versions()]
        if aliases.get(CHAMPION) == number:
            self.set_champion(successor if successor in held else None)
        if aliases.get(PINNED) == number:
            self.set_alias(PINNED, None)

    def set_champion(self, number: int | None) -> None:
        """Makes a version the champion, even one that was rejected."""
        if number and REJECTED in self.version(number).tags:
            self._client.delete_model_version_tag(self.name, str(number), REJECTED)
        self.set_alias(CHAMPION, number)

    def prune(self, keep: int) -> None:
        """Deletes all but the newest versions, those with any alias and the champion's parent."""
        versions, aliases = self.versions(), self.aliases()
        spared = {str(number) for number in aliases.values()}
        spared |= {v.tags.get("parent", "") for v in versions if v.number == aliases.get(CHAMPION)}
        for version in versions[:-keep]:
            if str(version.number) not in spared and "artifact" in version.tags:
                self.delete(version)

    def delete(self, version: Version) -> None:
        self._client.delete_model_version(self.name, str(version.number))
        if "artifact" in version.tags:
            self._files.delete(version.run_id, version.tags["artifact"])

    def delete_weights_except(self, versions: Iterable[Version]) -> None:
        spared = {(version.run_id, version.tags.get("artifact")) for version in versions}
        self._files.delete_except(self._experiment, spared)

    def discard(self) -> None:
        """Every version, and the experiment."""
        for version in self.versions():
            self.delete(version)
        if self._registered():
            self._client.delete_registered_model(self.name)
        if found := self._client.get_experiment_by_name(self._experiment_name):
            self._client.delete_experiment(found.experiment_id)

    def family(self) -> list["Registry"]:
        """This one, and those of the small models that have drafted for its target."""
        found = self._client.search_registered_models(f"name LIKE '{self.name}-%'", 1000)
        others = [copy.copy(self) for _ in found]
        for registry, model in zip(others, found, strict=True):
            registry.name = model.name
        return [self, *others]

    def version(self, number: int) -> Version:
        return _version(self._client.get_model_version(self.name, str(number)))

    def versions(self) -> list[Version]:
        found = self._client.search_model_versions(f"name = '{self.name}'")
        return sorted(map(_version, found), key=lambda version: version.number)

    def weights(self, version: Version) -> bytes:
        return self._files.get(version.run_id, version.tags["artifact"])

    @cached_property
    def _experiment(self) -> str:
        location = self._files.local.as_uri() if self._files.local else None
        for attempt in count(1):
            name = self._experiment_name + f"-{attempt}" * (attempt > 1)
            found = self._client.get_experiment_by_name(name)
            if found is None:
                break
            # One from before the home was moved or copied would write to the old place.
            if found.lifecycle_stage == "active" and location in (None, found.artifact_location):
                return found.experiment_id
        return self._client.create_experiment(name, location)

    def _registered(self) -> Any:
        return _unless_missing(self._client.get_registered_model, self.name)


def _unless_missing(get: Callable[[str], Any], key: str) -> Any:
    from mlflow.exceptions import MlflowException

    try:
        return get(key)
    except MlflowException as error:
        if error.error_code == MISSING:
            return None
        raise


def registry_errors() -> tuple[type[Exception], ...]:
    """What a registry raises when MLflow, its database or its files fail."""
    from mlflow.exceptions import MlflowException
    from sqlalchemy.exc import SQLAlchemyError

    return MlflowException, SQLAlchemyError, OSError


def _version(found: Any) -> Version:
    return Version(
        int(found.version), found.run_id, found.creation_timestamp / 1000, dict(found.tags)
    )
