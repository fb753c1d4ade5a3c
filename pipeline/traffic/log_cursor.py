"""Remembers how much of a log has been played, so that `learn` resumes where it stopped."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from datastore.damaged import read_or_set_aside
from datastore.files import write_document
from pipeline.traffic.request_log import LoggedRequest

FORMAT = 1
MAX_POSITIONS = 64  # the file keeps this many, for this log and others
SAVE_SECONDS = 2


class LogCursor:
    """A saved position in a request log.

    A position is a digest of all the requests before it. So a log is recognised after it has been
    renamed, gzipped or appended to, and another log under the same name is not.
    """

    def __init__(self, file: Path, requests: Iterable[LoggedRequest]) -> None:
        """Find the furthest of the positions in `file` that `requests` reach."""
        self.played = 0  # how many of the requests earlier runs have finished
        self._file = file
        self._saved_at = time.monotonic()
        saved = read_or_set_aside(file.parent, file, FORMAT) or {}
        self._earlier: list[str] = saved.get("places", [])
        self._position = ""
        self._finished: dict[str, bool] = {}  # the requests beyond it, in the log's order
        if known := set(self._earlier):
            release_digest = ""
            for count, request in enumerate(requests, 1):
                is_new_to_release = request.release_digest != release_digest
                release_digest = request.release_digest
                if request.digest in known or (is_new_to_release and release_digest in known):
                    self._position = request.digest
                    self.played = count

    def track(self, requests: Iterable[LoggedRequest]) -> Iterator[LoggedRequest]:
        """Note each request as it is taken. `finish` must follow for each."""
        for request in requests:
            self._finished[request.digest] = False
            yield request

    def finish(self, request: LoggedRequest) -> None:
        """Mark a request as done. They end in any order, and the cursor passes no open one."""
        self._finished[request.digest] = True
        while self._finished:
            oldest = next(iter(self._finished))
            if not self._finished[oldest]:
                break
            del self._finished[oldest]
            self._position = oldest
        if time.monotonic() - self._saved_at > SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        others = [position for position in self._earlier if position != self._position]
        positions = [*others, self._position][-MAX_POSITIONS:]
        write_document(self._file, FORMAT, {"places": positions})
        self._saved_at = time.monotonic()
