"""Shows how far a long job has got."""

import logging
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

log = logging.getLogger(__name__)

REPORT_SECONDS = 20


class ProgressBar:
    """A progress bar on a terminal, and an occasional line in a log."""

    def __init__(self, what: str, total: int) -> None:
        console = Console(stderr=True)
        self._progress = Progress(
            what,
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=console,
            auto_refresh=False,
            disable=not console.is_terminal,
        )
        self._task = self._progress.add_task(what, total=total)
        self._what, self._total, self._done, self._logged = what, total, 0, time.monotonic()

    def __enter__(self) -> "ProgressBar":
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def advance(self, count: int = 1) -> None:
        self._done = min(self._done + count, self._total)
        self._progress.update(self._task, completed=self._done, refresh=True)
        due = time.monotonic() - self._logged > REPORT_SECONDS or self._done == self._total
        if self._progress.disable and due and count:
            log.info("%s: %d/%d", self._what, self._done, self._total)
            self._logged = time.monotonic()
