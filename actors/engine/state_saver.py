"""Keeps an engine's index and tuner in home."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from conf.errors import summary
from datastore.home import Home

log = logging.getLogger(__name__)

SAVE_SECONDS = 30


class StateSaver:
    """`fetch(anyway)` gives the state, or None if it has not changed since it was last given."""

    def __init__(self, home: Home, fetch: Callable[[bool], dict[str, Any] | None]) -> None:
        self._home, self._fetch, self._saving = home, fetch, threading.Lock()
        self.error: str | None = None
        threading.Thread(target=self._keep_saving, name="saver", daemon=True).start()

    def save(self, anyway: bool = False) -> None:
        with self._saving:
            try:
                if state := self._fetch(anyway or bool(self.error)):
                    self._home.write_engine_state(state)
                self.error = None
            except OSError as error:
                if not self.error:
                    log.warning("The index and the tuner cannot be saved: %s", error)
                self.error = summary(error)

    def save_or_raise(self) -> None:
        self.save(anyway=True)
        if self.error:
            raise OSError(self.error)

    def _keep_saving(self) -> None:
        while True:
            time.sleep(SAVE_SECONDS)
            self.save()
