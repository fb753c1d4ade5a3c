"""Where the processes of a group post their addresses. It needs no torch, so it starts quickly."""

import threading


class StoreActor:
    def __init__(self) -> None:
        self._posts: dict[str, bytes] = {}
        self._changed = threading.Condition()

    def post(self, key: str, value: bytes) -> None:
        with self._changed:
            self._posts[key] = value
            self._changed.notify_all()

    def read(self, keys: list[str], seconds: float) -> list[bytes] | None:
        with self._changed:
            if self._changed.wait_for(lambda: self._posts.keys() >= set(keys), seconds):
                return [self._posts[key] for key in keys]
        return None
