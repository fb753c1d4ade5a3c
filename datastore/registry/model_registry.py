"""Drafter versions, training curves and benchmark results, in MLflow."""

import copy
import os
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from conf.gc_pause import gc_paused
from conf.schema import DEFAULT_TENANT, is_tracking_server
from datastore.registry.mlflow_database import local_database
from datastore.registry.weight_files import NOT_FOUND, Artifact, WeightFiles

CHAMPION = "champion"  # the alias of the last version to pass the gate
PINNED = "pinned"  # the alias of an operator's choice, which is served in place of the champion
REJECTED = "rejected"  # a version's tag, holding the reason
RESERVE = "reserve"  # the tag of a version that is the best of its kind, but was never champion
BY_HAND = "rolled back by hand"  # a reason for rejection
TARGET_TAG = "target_model"
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}  # its UI then shows runs
# Keeps MLflow off the network and the terminal.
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
    """One registered drafter."""

    number: int
    run_id: str
    created: float  # seconds since 1970
    tags: dict[str, str]

    @property
    def tenants(self) -> set[str]:
        """The tenants whose traces it or any of its ancestors was trained or evaluated on."""
        return set(self.tags.get("tenants", DEFAULT_TENANT).split(",")) - {""}

    @property
    def is_reserve(self) -> bool:
        """Whether it is sound, and unserved only because another kind of drafter was faster."""
        return RESERVE in self.tags and REJECTED not in self.tags

    @property
    def can_succeed(self) -> bool:
        """Whether it may become the champion again when a later one is taken out of service."""
        return REJECTED not in self.tags and RESERVE not in self.tags


def model_name(fingerprint: str) -> str:
    """Return the name of a drafter's registered model, which is also its experiment's."""
    return f"draftloop-{fingerprint}"


class ServedVersion(NamedTuple):
    alias: str  # the one that decides what is served
    number: int | None


class Registry:
    """One `DrafterSpec`'s experiment and registered model. Each trainer process has its own run.

    With no `uri`, MLflow's database is a file under home.
    """

    def __init__(
        self,
        uri: str | None,
        home: Path,
        fingerprint: str,
        experiment: str | None = None,
        target_name: str = "",
    ) -> None:
        """With `target_name`, the experiment and the model get it as a tag and a description."""
        os.environ.update(MLFLOW_ENVIRONMENT)  # read on import
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")  # its own default is 120 s
        folder = home / "mlflow"
        artifacts = None if is_tracking_server(uri) else folder / "artifacts"
        with gc_paused():
            from mlflow import MlflowClient

            self.uri = uri or local_database(folder)
        self._database = None if uri else folder / "mlflow.db"
        self._client = MlflowClient(self.uri, self.uri)
        self._files = WeightFiles(self._client, self.uri, artifacts)
        self.name = model_name(fingerprint)
        self._experiment_name = experiment or self.name
        self._target_name = target_name
        self._description = f"The drafters that draftloop has trained for {target_name}"

    @property
    def is_deleted(self) -> bool:
        """Whether home's database is gone, so that only a new process can use the registry."""
        return self._database is not None and not self._database.exists()

    def start_run(self, name: str, params: Mapping[str, Any]) -> str:
        """Start a run, and return its id."""
        from mlflow.entities import Param

        run = self._client.create_run(self._experiment, run_name=name).info.run_id
        self._client.log_batch(
            run, params=[Param(key, str(value)) for key, value in params.items()]
        )
        if self._target_name:
            tags = {TARGET_TAG: self._target_name, **EXPERIMENT_TAGS}
            for key, value in {**tags, "mlflow.note.content": self._description}.items():
                if key not in self._client.get_experiment(self._experiment).tags:
                    self._client.set_experiment_tag(self._experiment, key, value)
        return run

    def curves_page(self) -> str | None:
        """Return the path in MLflow's UI of the newest training run's curves, if there is a run."""
        query = "attributes.run_name = 'drafter'"
        for run in self._client.search_runs([self._experiment], query, max_results=1):
            return f"/#/experiments/{self._experiment}/runs/{run.info.run_id}/model-metrics"
        return None

    def log(self, run: str, step: int, metrics: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        self._client.log_batch(
            run, [Metric(key, value, now, step) for key, value in metrics.items()]
        )

    def attach(self, run: str, file: Path) -> None:
        """Store a file among a run's artifacts."""
        self._client.log_artifact(run, str(file))

    def end_run(self, run: str) -> None:
        self._client.set_terminated(run)

    def has_run(self, run: str) -> bool:
        return bool(run) and _get_or_none(self._client.get_run, run) is not None

    def register(self, run: str, step: int, weights: bytes, tags: Mapping[str, object]) -> Version:
        """Store weights as a new version, which has no alias yet. Tags of None are left out."""
        path = self._files.put(run, step, weights)
        model = self._registered_model() or self._client.create_registered_model(self.name)
        if self._target_name and TARGET_TAG not in model.tags:
            self._client.update_registered_model(self.name, model.description or self._description)
            self._client.set_registered_model_tag(self.name, TARGET_TAG, self._target_name)
        source = f"{self._client.get_run(run).info.artifact_uri}/{path}"
        text_tags = {key: str(value) for key, value in tags.items() if value is not None}
        text_tags["artifact"] = path
        return _to_version(self._client.create_model_version(self.name, source, run, text_tags))

    def aliases(self) -> dict[str, int]:
        model = self._registered_model()
        return {alias: int(number) for alias, number in model.aliases.items()} if model else {}

    def set_alias(self, alias: str, number: int | None) -> None:
        """Point an alias at a version, or with None, remove it."""
        if number is not None:
            self._client.set_registered_model_alias(self.name, alias, str(number))
        elif alias in self.aliases():
            self._client.delete_registered_model_alias(self.name, alias)

    def serving(self) -> ServedVersion:
        """Return the version that should be served: the pinned one, or else the champion."""
        aliases = self.aliases()
        alias = PINNED if PINNED in aliases else CHAMPION
        return ServedVersion(alias, aliases.get(alias))

    def previous_version(self, number: int) -> int | None:
        """Return the newest earlier version that has been champion, and was not rejected."""
        sound = [version.number for version in self.versions() if version.can_succeed]
        return max((each for each in sound if each < number), default=None)

    def newest(self, target: str) -> Version | None:
        """Return the newest version with this tag `target` that has not been rejected."""
        for version in reversed(self.versions()):
            if version.tags.get("target") == target and REJECTED not in version.tags:
                return version
        return None

    def reject(self, number: int, reason: str, successor: int | None) -> None:
        """Take a version out of service. If it is the champion, `successor` takes its place."""
        self._client.set_model_version_tag(self.name, str(number), REJECTED, reason[:1000])
        aliases = self.aliases()
        existing = [version.number for version in self.versions()]
        if aliases.get(CHAMPION) == number:
            self.set_champion(successor if successor in existing else None)
        if aliases.get(PINNED) == number:
            self.set_alias(PINNED, None)

    def set_champion(self, number: int | None) -> None:
        """Make a version the champion, even a reserve or one that was rejected."""
        for tag in self.version(number).tags.keys() & {REJECTED, RESERVE} if number else ():
            self._client.delete_model_version_tag(self.name, str(number), tag)
        self.set_alias(CHAMPION, number)

    def prune(self, keep: int) -> None:
        """Delete all but the newest versions, the newest of each kind, those with any alias, and
        the champion's parent."""
        versions = self.versions()
        aliases = self.aliases()
        protected = {str(number) for number in aliases.values()}
        sound = [version for version in versions if REJECTED not in version.tags]
        protected.update({each.tags.get("target"): str(each.number) for each in sound}.values())
        for version in versions:
            if version.number == aliases.get(CHAMPION):
                protected.add(version.tags.get("parent", ""))
        for version in versions[:-keep]:
            if str(version.number) not in protected and "artifact" in version.tags:
                self.delete(version)

    def delete(self, version: Version) -> None:
        if "artifact" in version.tags:
            self._files.delete(version.run_id, version.tags["artifact"])
        # MLflow keeps a deleted version's tags.
        self._client.set_model_version_tag(self.name, str(version.number), "tenants", "")
        self._client.delete_model_version(self.name, str(version.number))

    def delete_weights_except(self, versions: Iterable[Version]) -> None:
        """Delete the weights, of any of the target's drafters, that none of these versions name."""
        keep = {Artifact(version.run_id, version.tags.get("artifact", "")) for version in versions}
        self._files.delete_except(self.name, keep)

    def discard(self) -> None:
        """Delete every version, the registered model and the experiment."""
        for version in self.versions():
            self.delete(version)
        if self._registered_model():
            self._client.delete_registered_model(self.name)
        if found := self._client.get_experiment_by_name(self._experiment_name):
            self._client.delete_experiment(found.experiment_id)

    def for_all_drafters(self) -> list["Registry"]:
        """Return this registry of a target's head, and those of the target's other drafters."""
        registries = [self]
        for model in self._client.search_registered_models(f"name LIKE '{self.name}-%'", 1000):
            registry = copy.copy(self)
            registry.name = model.name
            registries.append(registry)
        return registries

    def version(self, number: int) -> Version:
        return _to_version(self._client.get_model_version(self.name, str(number)))

    def versions(self) -> list[Version]:
        """Return every version, oldest first."""
        found = self._client.search_model_versions(f"name = '{self.name}'")
        return sorted(map(_to_version, found), key=lambda version: version.number)

    def weights(self, version: Version) -> bytes:
        return self._files.get(version.run_id, version.tags["artifact"])

    @cached_property
    def _experiment(self) -> str:
        """The experiment's id. If its name is taken by an unusable one, a number is appended."""
        location = self._files.local.as_uri() if self._files.local else None
        for attempt in count(1):
            name = self._experiment_name if attempt == 1 else f"{self._experiment_name}-{attempt}"
            found = self._client.get_experiment_by_name(name)
            if found is None:
                break
            # One from before the home was moved or copied would write to the old place.
            if found.lifecycle_stage == "active" and location in (None, found.artifact_location):
                return found.experiment_id
        return self._client.create_experiment(name, location)

    def _registered_model(self) -> Any:
        return _get_or_none(self._client.get_registered_model, self.name)


def _get_or_none(get: Callable[[str], Any], key: str) -> Any:
    from mlflow.exceptions import MlflowException

    try:
        return get(key)
    except MlflowException as error:
        if error.error_code == NOT_FOUND:
            return None
        raise


def registry_errors() -> tuple[type[Exception], ...]:
    """Return the types that a registry raises when MLflow, its database or its files fail."""
    from mlflow.exceptions import MlflowException
    from sqlalchemy.exc import SQLAlchemyError

    return MlflowException, SQLAlchemyError, OSError


def _to_version(found: Any) -> Version:
    return Version(
        number=int(found.version),
        run_id=found.run_id,
        created=found.creation_timestamp / 1000,
        tags=dict(found.tags),
    )
