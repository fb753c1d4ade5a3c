"""Remembers how much of a log has been played, so that `learn` goes on where it stopped."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from datastore.files import read_document, write_document
from pipeline.traffic.request_log import LoggedRequest

FORMAT = 1
KEPT = 64  # logs
SAVE_SECONDS = 2


class LogCursor:
    """A place is a digest of all the requests before it. So a log is known again after it has been
    renamed, gzipped or added to, and another log under the same name is not."""

    def __init__(self, file: Path, requests: Iterable[LoggedRequest]) -> None:
        self._file, self._saved_at = file, time.monotonic()
        self._others: list[str] = (read_document(file, FORMAT) or {}).get("places", [])
        self._place, self.played, known = "", 0, set(self._others)
        for count, request in enumerate(requests if known else (), 1):
            if request.place in known:
                self._place, self.played = request.place, count
        self._open: dict[str, bool] = {}  # in the log's order: a place, and whether it has finished

    def track(self, requests: Iterable[LoggedRequest]) -> Iterator[LoggedRequest]:
        for request in requests:
            self._open[request.place] = False
            yield request

    def finish(self, request: LoggedRequest) -> None:
        """Requests end in any order. The place moves past those with no open one before them."""
        self._open[request.place] = True
        while self._open and self._open[first := next(iter(self._open))]:
            self._place = first
            del self._open[first]
        if time.monotonic() - self._saved_at > SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        places = [place for place in self._others if place != self._place][1 - KEPT :]
        write_document(self._file, FORMAT, {"places": [*places, self._place]})
        self._saved_at = time.monotonic()
