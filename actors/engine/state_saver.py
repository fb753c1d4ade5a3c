"""Saves an engine's indexes and tuner to home, periodically and on request."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from conf.errors import summary
from datastore.home import Home

log = logging.getLogger(__name__)

EngineState = dict[str, Any]  # JSON, as `EngineCore.state` returns it

SAVE_SECONDS = 30


class StateSaver:
    def __init__(self, home: Home, get_state: Callable[[bool], EngineState | None]) -> None:
        """`get_state(force)` may return None, unless forced, if nothing has changed."""
        self.error: str | None = None  # of the last save
        self._home = home
        self._get_state = get_state
        self._lock = threading.Lock()
        threading.Thread(target=self._save_periodically, name="state-saver", daemon=True).start()

    def save(self, force: bool = False) -> None:
        """Save the state if it has changed or the last save failed. A failure sets `error`."""
        with self._lock:
            try:
                state = self._get_state(force or self.error is not None)
                if state:
                    self._home.write_engine_state(state)
                if self.error:
                    log.info("The index and the tuner are being saved again")
                self.error = None
            except OSError as error:
                if not self.error:
                    log.warning("The index and the tuner cannot be saved: %s", error)
                self.error = summary(error)

    def save_or_raise(self) -> None:
        """Save the state even if it seems unchanged, and raise OSError if that fails."""
        self.save(force=True)
        if self.error:
            raise OSError(self.error)

    def _save_periodically(self) -> None:
        while True:
            time.sleep(SAVE_SECONDS)
            self.save()
