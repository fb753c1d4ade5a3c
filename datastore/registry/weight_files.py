"""The drafters' files, as artifacts of MLflow runs. Each is known by its run and its path there."""

import shutil
import tempfile
from collections.abc import Container
from pathlib import Path
from typing import Any

FILE, STEP = "model.safetensors", "step-"
MISSING = "RESOURCE_DOES_NOT_EXIST"


class WeightFiles:
    """`local` is the artifacts' folder, unless a tracking server stores them."""

    def __init__(self, client: Any, uri: str, local: Path | None) -> None:
        self._client, self._uri, self.local = client, uri, local

    def put(self, run: str, step: int, weights: bytes) -> str:
        """Returns the path."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, FILE).write_bytes(weights)
            self._client.log_artifacts(run, folder, path := f"{STEP}{step}")
        return path

    def get(self, run: str, path: str) -> bytes:
        """FileNotFoundError means that they are gone, and not that MLflow is out of reach."""
        from mlflow.exceptions import MlflowException

        if local := self._local_folder(run, path):
            return (local / FILE).read_bytes()
        with tempfile.TemporaryDirectory() as folder:
            try:
                file = self._client.download_artifacts(run, f"{path}/{FILE}", folder)
            except MlflowException as error:
                if error.error_code == MISSING:
                    raise FileNotFoundError(path) from error
                raise
            return Path(file).read_bytes()

    def delete(self, run: str, path: str) -> None:
        if local := self._local_folder(run, path):
            shutil.rmtree(local)
        else:
            self._repository(run).delete_artifacts(path)

    def delete_except(self, experiment: str, spared: Container[tuple[str, str | None]]) -> None:
        if self.local:
            found = [(f.parents[1].name, f.name) for f in self.local.glob("*/artifacts/*")]
        else:
            runs = [
                r.info.run_id for r in self._client.search_runs([experiment], max_results=50000)
            ]
            found = [(run, f.path) for run in runs for f in self._repository(run).list_artifacts()]
        for run, path in found:
            if path.startswith(STEP) and (run, path) not in spared:
                self.delete(run, path)

    def _repository(self, run: str) -> Any:
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        return get_artifact_repository(self._client.get_run(run).info.artifact_uri, self._uri)

    def _local_folder(self, run: str, path: str) -> Path | None:
        """MLflow records absolute paths, which moving a home would break."""
        if self.local is None:
            return None
        folder = self.local / run / "artifacts" / path
        inside = folder.is_dir() and folder.resolve().is_relative_to(self.local.resolve())
        return folder if inside else None
