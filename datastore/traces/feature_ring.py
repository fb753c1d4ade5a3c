"""Stores a replica's own features on its node's disk, for as long as its process lives."""

import os
import tempfile
import threading
import time
from collections.abc import Collection
from typing import NamedTuple

from safetensors.torch import load, save
from torch import Tensor


class _Extent(NamedTuple):
    offset: int
    size: int
    written_at: float


class FeatureRing:
    """A ring buffer in a file with no name, so that nothing outlasts the process on that node."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        self._extents: dict[str, _Extent] = {}  # by trace id, oldest first
        self._end = 0

    def trace_ids(self) -> list[str]:
        with self._lock:
            return list(self._extents)

    def put(self, trace_id: str, features: Tensor) -> None:
        """Store a trace's features in place of the oldest. Skip any that cannot fit."""
        content = save({"features": features.cpu()})
        if len(content) > self._max_bytes:
            return
        with self._lock:
            if self._end + len(content) > self._max_bytes:
                self._evict_between(self._end, self._max_bytes)
                self._end = 0
            self._evict_between(self._end, self._end + len(content))
            self._write(self._end, content)
            self._extents[trace_id] = _Extent(self._end, len(content), time.time())
            self._end += len(content)

    def get(self, trace_id: str) -> Tensor | None:
        with self._lock:
            extent = self._extents.get(trace_id)
            if extent is None:
                return None
            content = os.pread(self._file.fileno(), extent.size, extent.offset)
        return load(content)["features"]

    def has(self, trace_id: str) -> bool:
        return trace_id in self._extents

    def check_writable(self) -> None:
        """Raise OSError unless there is room for a file."""
        with tempfile.TemporaryFile() as file:
            file.write(bytes(min(1 << 20, self._max_bytes)))

    def keep_only(self, trace_ids: Collection[str]) -> None:
        with self._lock:
            for trace_id in self._extents.keys() - set(trace_ids):
                self._remove(trace_id)

    def expire(self, before: float) -> None:
        """Delete the features that were written before this time."""
        with self._lock:
            for trace_id, extent in list(self._extents.items()):
                if extent.written_at < before:
                    self._remove(trace_id)

    def _evict_between(self, start: int, end: int) -> None:
        while self._extents:
            trace_id, oldest = next(iter(self._extents.items()))
            if not start <= oldest.offset < end:
                return
            self._remove(trace_id)

    def _remove(self, trace_id: str) -> None:
        extent = self._extents.pop(trace_id)
        self._write(extent.offset, bytes(extent.size))

    def _write(self, offset: int, content: bytes) -> None:
        self._file.seek(offset)
        self._file.write(content)
        self._file.flush()
