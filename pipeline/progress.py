"""Shows how far a long task has got."""

import logging
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

log = logging.getLogger(__name__)

LOG_SECONDS = 20


class ProgressBar:
    """A progress bar on a terminal, and otherwise an occasional line in the log."""

    def __init__(self, title: str, total: int) -> None:
        console = Console(stderr=True)
        self._on_terminal = console.is_terminal
        self._progress = Progress(
            title,
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            "{task.fields[note]}",
            console=console,
            auto_refresh=False,
            disable=not self._on_terminal,
        )
        self._task = self._progress.add_task(title, total=total, note="")
        self._title = title
        self._total = total
        self._done = 0
        self._logged_at = time.monotonic()

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._on_terminal:
            self._progress.stop()

    def note(self, text: str) -> None:
        """Show what is going on while the count stands still."""
        self._progress.update(self._task, note=text, refresh=True)
        if text and not self._on_terminal and time.monotonic() - self._logged_at > LOG_SECONDS:
            log.info("%s: %d/%d, %s", self._title, self._done, self._total, text)
            self._logged_at = time.monotonic()

    def advance(self, count: int = 1) -> None:
        """Count work that is done. If there is more than was expected, the total grows."""
        was_unfinished = self._done < self._total
        self._done += count
        self._total = max(self._total, self._done)
        self._progress.update(self._task, completed=self._done, total=self._total, refresh=True)
        if self._on_terminal or not count:
            return
        has_just_finished = was_unfinished and self._done == self._total
        if has_just_finished or time.monotonic() - self._logged_at > LOG_SECONDS:
            log.info("%s: %d/%d", self._title, self._done, self._total)
            self._logged_at = time.monotonic()
