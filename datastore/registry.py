"""Drafter versions, training curves and benchmark results, in MLflow."""

import os
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote

CHAMPION = "champion"
WEIGHTS = "model.safetensors"
QUIET = {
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
    tags: dict[str, str]


class Registry:
    """One experiment and one registered model for each target. A run is one trainer's life."""

    def __init__(self, uri: str | None, home: Path, fingerprint: str) -> None:
        os.environ.update(QUIET)  # read on import
        from mlflow import MlflowClient

        folder = home / "mlflow"
        # A tracking server stores artifacts itself. A bare database does not.
        served = uri is not None and uri.startswith(("http://", "https://", "databricks"))
        self._local = None if served else folder / "artifacts"
        if uri is None:
            folder.mkdir(exist_ok=True)
            uri = f"sqlite:///{quote(str(folder / 'mlflow.db'))}"
        self._client = MlflowClient(uri, uri)
        self.name = f"draftloop-{fingerprint}"
        self._experiment = self._open_experiment()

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

    def register(self, run: str, step: int, weights: bytes, tags: Mapping[str, object]) -> Version:
        path = f"step-{step}"
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, WEIGHTS).write_bytes(weights)
            self._client.log_artifacts(run, folder, path)
        if not self._registered():
            self._client.create_registered_model(self.name)
        source = f"{self._client.get_run(run).info.artifact_uri}/{path}"
        text = {key: str(value) for key, value in tags.items()} | {"artifact": path}
        return _version(self._client.create_model_version(self.name, source, run, text))

    def crown(self, version: Version) -> None:
        self._client.set_registered_model_alias(self.name, CHAMPION, str(version.number))

    def champion(self) -> Version | None:
        model = self._registered()
        if not model or CHAMPION not in model.aliases:
            return None
        return _version(self._client.get_model_version_by_alias(self.name, CHAMPION))

    def versions(self) -> list[Version]:
        found = self._client.search_model_versions(f"name = '{self.name}'")
        return sorted(map(_version, found), key=lambda version: version.number)

    def weights(self, version: Version) -> bytes:
        path = f"{version.tags['artifact']}/{WEIGHTS}"
        # MLflow records absolute paths, which moving a home would break.
        if self._local and (file := self._local / version.run_id / "artifacts" / path).exists():
            return file.read_bytes()
        with tempfile.TemporaryDirectory() as folder:
            return Path(self._client.download_artifacts(version.run_id, path, folder)).read_bytes()

    def _open_experiment(self) -> str:
        location = self._local.as_uri() if self._local else None
        for attempt in count(1):
            name = self.name if attempt == 1 else f"{self.name}-{attempt}"
            found = self._client.get_experiment_by_name(name)
            if found is None:
                break
            # One from before the home was moved or copied would write to the old place.
            if found.lifecycle_stage == "active" and location in (None, found.artifact_location):
                return found.experiment_id
        return self._client.create_experiment(name, location)

    def _registered(self) -> Any:
        found = self._client.search_registered_models(f"name = '{self.name}'")
        return self._client.get_registered_model(self.name) if found else None


def _version(found: Any) -> Version:
    return Version(int(found.version), found.run_id, dict(found.tags))
