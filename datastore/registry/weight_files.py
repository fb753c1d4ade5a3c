"""Stores drafters' weights as artifacts of MLflow runs."""

import shutil
import tempfile
from collections.abc import Container
from pathlib import Path
from typing import Any, NamedTuple

FILE = "model.safetensors"
PATH_PREFIX = "step-"
NOT_FOUND = "RESOURCE_DOES_NOT_EXIST"  # MLflow's error code


class Artifact(NamedTuple):
    run: str
    path: str


class WeightFiles:
    """Keeps the files in the folder `local`, or if that is None, on the tracking server."""

    def __init__(self, client: Any, uri: str, local: Path | None) -> None:
        self._client = client
        self._uri = uri
        self.local = local

    def put(self, run: str, step: int, weights: bytes) -> str:
        """Store a run's weights at a step, and return their path."""
        path = f"{PATH_PREFIX}{step}"
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, FILE).write_bytes(weights)
            self._client.log_artifacts(run, folder, path)
        return path

    def get(self, run: str, path: str) -> bytes:
        """Read weights. Raise FileNotFoundError if they are gone, not if MLflow is unreachable."""
        from mlflow.exceptions import MlflowException

        if local := self._local_folder(run, path):
            return (local / FILE).read_bytes()
        with tempfile.TemporaryDirectory() as folder:
            try:
                file = self._client.download_artifacts(run, f"{path}/{FILE}", folder)
            except MlflowException as error:
                if error.error_code == NOT_FOUND:
                    raise FileNotFoundError(path) from error
                raise
            return Path(file).read_bytes()

    def delete(self, run: str, path: str) -> None:
        if local := self._local_folder(run, path):
            shutil.rmtree(local)
        else:
            self._repository(run).delete_artifacts(path)

    def delete_except(self, prefix: str, keep: Container[Artifact]) -> None:
        """Delete all other weights in the experiments whose names have this prefix."""
        for artifact in self._artifacts(prefix):
            if artifact.path.startswith(PATH_PREFIX) and artifact not in keep:
                self.delete(artifact.run, artifact.path)

    def _artifacts(self, prefix: str) -> list[Artifact]:
        """List every artifact in the local folder, or else on the server, even of deleted runs."""
        from mlflow.entities import ViewType

        if self.local:
            folders = self.local.glob("*/artifacts/*")
            return [Artifact(folder.parents[1].name, folder.name) for folder in folders]
        found = self._client.search_experiments(
            ViewType.ALL, filter_string=f"name LIKE '{prefix}%'"
        )
        ids = [experiment.experiment_id for experiment in found]
        runs = self._client.search_runs(ids, "", ViewType.ALL, max_results=50000) if ids else []
        return [
            Artifact(run.info.run_id, file.path)
            for run in runs
            for file in self._repository(run.info.run_id).list_artifacts()
        ]

    def _repository(self, run: str) -> Any:
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        return get_artifact_repository(self._client.get_run(run).info.artifact_uri, self._uri)

    def _local_folder(self, run: str, path: str) -> Path | None:
        """Find an artifact under `local`. MLflow records absolute paths, which a move breaks."""
        if self.local is None:
            return None
        folder = self.local / run / "artifacts" / path
        inside = folder.is_dir() and folder.resolve().is_relative_to(self.local.resolve())
        return folder if inside else None
