"""The target's features for recent traces: too large for Redis, so files beside it."""

import threading
from collections import deque
from collections.abc import Callable, Collection
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from datastore.files import write_atomically

SUFFIX = ".v1.safetensors"


class FeatureStore:
    """One process writes and any may read. The oldest files go first."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self._files: deque[tuple[Path, int]] | None = None
        self._held, self._writing = 0, threading.Lock()

    def put(self, key: str, features: Tensor) -> None:
        content = save({"features": features.cpu()})
        if len(content) > self._max_bytes:
            return
        with self._writing:
            files = self._files = self._files or self._scan()
            while self._held + len(content) > self._max_bytes:
                oldest, size = files.popleft()
                oldest.unlink(missing_ok=True)
                self._held -= size
            write_atomically(self._path(key), content, durable=False)
            files.append((self._path(key), len(content)))
            self._held += len(content)

    def get(self, key: str) -> Tensor | None:
        """None once evicted, or if a power cut took the file's content."""
        try:
            return load(self._path(key).read_bytes())["features"]
        except (FileNotFoundError, SafetensorError):
            return None

    def has(self, key: str) -> bool:
        return self._path(key).exists()

    def keep_only(self, keys: Collection[str]) -> None:
        self._remove(lambda path: path.name.removesuffix(SUFFIX) not in keys)

    def expire(self, before: float) -> None:
        self._remove(lambda path: path.stat().st_mtime < before)

    def _remove(self, doomed: Callable[[Path], bool]) -> None:
        with self._writing:
            self._files = None
            for path, _ in self._scan():
                if doomed(path):
                    path.unlink()

    def _path(self, key: str) -> Path:
        if not key.isalnum():
            raise ValueError(f"{key!r} is not a trace id")
        return self._folder / (key + SUFFIX)

    def _scan(self) -> deque[tuple[Path, int]]:
        self._folder.mkdir(exist_ok=True)
        found = sorted((path.stat().st_mtime_ns, path) for path in self._folder.iterdir())
        files = deque((path, path.stat().st_size) for _, path in found)
        self._held = sum(size for _, size in files)
        return files
