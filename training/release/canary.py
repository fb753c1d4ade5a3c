"""Follows the registry, and rolls a new drafter back if its live acceptance has collapsed."""

import logging
import threading
from collections.abc import Callable
from itertools import takewhile

from scipy import special

from conf.errors import summary
from datastore.traces.store import TraceStore
from serving.core.status import DrafterStatus
from training.data.replay_buffer import Example
from training.recipes.base import Recipe
from training.release.deployment import ActiveVersion, DeploymentManager

log = logging.getLogger(__name__)

POLL_SECONDS = 2
CANARY_TOKENS = 2000  # guesses, after which a drafter is left alone
COLLAPSE = 0.5  # of the acceptance that the drafter before it would have had
FLOOR = 0.05  # stands in for that where there was none
DOUBT = 0.001
TRACES = 3, 8  # the fewest and the most that are replayed


class CanaryMonitor:
    """The new drafter is judged as it is served, so a fault in serving counts. The old one is
    replayed on the same requests, so a shift in traffic, which both would suffer, does not."""

    def __init__(
        self,
        champion: DeploymentManager,
        recipe: Recipe,
        store: TraceStore,
        live: Callable[[], DrafterStatus],
    ) -> None:
        self._champion, self._recipe, self._store, self._live = champion, recipe, store, live
        self._rival: ActiveVersion | None = None  # None once the probation is over
        self._last_before: str | None = None
        self._judged = (0, "")
        self.error: str | None = None
        self._attempt(champion.follow)
        self._watched = champion.active

    def run(self, stop: threading.Event) -> None:
        """On its own thread, since the trainer may be giving way to requests for a long time."""
        while not stop.wait(POLL_SECONDS):
            self._attempt(self.check)

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            work()
            self.error = None
        except Exception as failure:  # the drafter in service stays, until MLflow or Redis is back
            error = summary(failure)
            if not self.error:
                log.warning("The drafter cannot be kept up to date for now: %s", error)
            self.error = error

    def check(self) -> None:
        self._champion.follow()
        active = self._champion.active
        if active is not self._watched:
            self._last_before = next((trace.id for trace in self._store.newest(1)), None)
            self._rival, self._watched = self._watched if active.version else None, active
        if self._rival is None or self._champion.pinned:
            return
        live = self._live()
        asked, right = live["asked"], live["right"]
        suspect = live["version"] == active.version and _is_below(right, asked, COLLAPSE)
        expected = self._rivals_acceptance(self._rival, asked) if suspect else None
        if expected and _is_below(right, asked, COLLAPSE * expected):
            reason = f"it guessed {right} of {asked} live tokens, where {expected:.0%} were due"
            if self._champion.depose(active, reason, self._rival.version):
                self._watched, self._rival = self._champion.active, None
        if asked >= CANARY_TOKENS:
            self._rival = None

    def _rivals_acceptance(self, rival: ActiveVersion, asked: int) -> float | None:
        """None if there is too little to go on, or nothing new since the last time."""
        newest = self._store.newest(TRACES[1])
        traces = list(takewhile(lambda trace: trace.id != self._last_before, newest))
        if len(traces) < TRACES[0] or self._judged == (asked, traces[0].id):
            return None
        self._judged = asked, traces[0].id
        found = (Example.of(trace, self._store.features.get(trace.id)) for trace in traces)
        examples = [example for example in found if example and example.size > 0]
        replay, size = self._recipe.evaluator(rival.weights), sum(e.size for e in examples)
        rate = sum(replay(example, 1) for example in examples) / max(size, 1)
        return rate if rival.weights else max(rate, FLOOR)


def _is_below(right: int, asked: int, rate: float) -> bool:
    return bool(special.bdtr(right, asked, min(rate, 1)) < DOUBT)
