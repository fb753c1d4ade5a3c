"""Logs how long each stage of a server's start takes."""

import logging
import time

import psutil

log = logging.getLogger(__name__)


class StartupLog:
    def __init__(self) -> None:
        self._stage_started_at = psutil.Process().create_time()

    def stage(self, what: str) -> None:
        """Log the stage that has just ended."""
        now = time.time()
        log.info("%s in %.1f s", what, now - self._stage_started_at)
        self._stage_started_at = now
