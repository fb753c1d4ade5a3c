"""Logs how long each stage of a server's start takes."""

import logging
import time

import psutil

log = logging.getLogger(__name__)


class StartupLog:
    def __init__(self) -> None:
        self._stage_started_at = psutil.Process().create_time()
        self._unlogged: list[tuple[str, float]] = []

    def record(self, what: str) -> None:
        """Time the stage that has just ended, to be logged with the next.

        The start may yet be refused, and the refusal is then the command's only line.
        """
        now = time.time()
        self._unlogged.append((what, now - self._stage_started_at))
        self._stage_started_at = now

    def stage(self, what: str) -> None:
        """Log the stage that has just ended."""
        self.record(what)
        for name, seconds in self._unlogged:
            log.info("%s in %.1f s", name, seconds)
        self._unlogged.clear()
