"""Stores the target's features for recent traces, as files: they are too large for Redis."""

import tempfile
import threading
from collections import deque
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple, Protocol

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from datastore.damaged import set_aside
from datastore.files import write_atomically

SUFFIX = ".v1.safetensors"
PROBE_BYTES = 1 << 20


class _File(NamedTuple):
    path: Path
    size: int


class Features(Protocol):
    """What `FeatureStore`, a replica's `FeatureRing` and the proxies for them all offer."""

    def put(self, trace_id: str, features: Tensor) -> None: ...

    def get(self, trace_id: str) -> Tensor | None: ...

    def has(self, trace_id: str) -> bool: ...

    def check_writable(self) -> None: ...

    def keep_only(self, trace_ids: Collection[str]) -> None: ...

    def expire(self, before: float) -> None: ...


class FeatureStore:
    """A file for each trace, up to a size in all. One process writes, and any may read."""

    def __init__(self, folder: Path, max_bytes: int, kind: str = "") -> None:
        """Files of another `kind` hold other layers' states. They are evicted, but never read."""
        self._suffix = kind + SUFFIX
        self._folder = folder
        self._max_bytes = max_bytes
        self._write_lock = threading.Lock()
        self._files: deque[_File] = deque()  # oldest first; a write scans the folder if it is empty
        self._total_bytes = 0

    def put(self, trace_id: str, features: Tensor) -> None:
        """Store a trace's features, evicting the oldest to make room. Skip any that cannot fit."""
        content = save({"features": features.cpu()})
        if len(content) > self._max_bytes:
            return
        with self._write_lock:
            if not (self._files and self._folder.exists()):
                self._files = deque(self._scan())
                self._total_bytes = sum(file.size for file in self._files)
            while self._total_bytes + len(content) > self._max_bytes:
                oldest = self._files.popleft()
                oldest.path.unlink(missing_ok=True)
                self._total_bytes -= oldest.size
            path = self._path(trace_id)
            write_atomically(path, content, durable=False)
            self._files.append(_File(path, len(content)))
            self._total_bytes += len(content)

    def get(self, trace_id: str) -> Tensor | None:
        """Read a trace's features, unless they were evicted or a power cut emptied their file."""
        path = self._path(trace_id)
        try:
            return load(path.read_bytes())["features"]
        except FileNotFoundError:
            return None
        except SafetensorError as error:
            set_aside(self._folder.parent, path, error)
            return None

    def check_writable(self) -> None:
        """Raise OSError unless there is room for a file."""
        self._folder.mkdir(exist_ok=True)
        with tempfile.TemporaryFile(dir=self._folder) as file:
            file.write(bytes(min(PROBE_BYTES, self._max_bytes)))

    def has(self, trace_id: str) -> bool:
        return self._path(trace_id).exists()

    def keep_only(self, trace_ids: Collection[str]) -> None:
        self._remove_if(lambda path: path.name.removesuffix(self._suffix) not in trace_ids)

    def expire(self, before: float) -> None:
        """Delete the features that were written before this time."""
        self._remove_if(lambda path: path.stat().st_mtime < before)

    def _remove_if(self, condition: Callable[[Path], bool]) -> None:
        with self._write_lock:
            self._files.clear()
            for file in self._scan():
                if condition(file.path):
                    file.path.unlink()

    def _path(self, trace_id: str) -> Path:
        if not trace_id.isalnum():
            raise ValueError(f"{trace_id!r} is not a trace id")
        return self._folder / (trace_id + self._suffix)

    def _scan(self) -> list[_File]:
        """List the folder, oldest file first."""
        self._folder.mkdir(exist_ok=True)
        paths = sorted(self._folder.iterdir(), key=lambda path: (path.stat().st_mtime_ns, path))
        return [_File(path, path.stat().st_size) for path in paths]
