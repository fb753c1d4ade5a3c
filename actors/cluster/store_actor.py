"""The actor behind a RayStore. It has its own module so that it starts without importing torch."""

import threading


class StoreActor:
    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._changed = threading.Condition()

    def put(self, key: str, value: bytes) -> None:
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()

    def get(self, keys: list[str], timeout: float) -> list[bytes] | None:
        """Return the values once every key has one, or None if the time runs out."""
        with self._changed:
            if self._changed.wait_for(lambda: self._values.keys() >= set(keys), timeout):
                return [self._values[key] for key in keys]
        return None
