"""Runs the trainer's own requests, in the time that clients' requests leave."""

from collections.abc import Sequence
from concurrent.futures import Future

from serving.core.outputs import BackgroundOutput
from serving.core.request import Request
from serving.engine.engine import Engine


class BackgroundJobs:
    """Holds the requests that the trainer last asked for. Call it between two steps."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._jobs: dict[str, Future[BackgroundOutput | None]] = {}

    def replace(self, requests: Sequence[Request]) -> list[Future[BackgroundOutput | None]]:
        """Start those of the requests that are new, and abort all others.

        So the caller can ask again for as long as it likes. A request that fails gives None.
        """
        wanted = {request.id for request in requests}
        for request_id in self._jobs.keys() - wanted:
            self._engine.abort(request_id)
            del self._jobs[request_id]
        for request in requests:
            if request.id not in self._jobs:
                self._jobs[request.id] = self._engine.add_background(request)
        return [self._jobs[request.id] for request in requests]
