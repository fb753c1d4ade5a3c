"""Follows the registry, and rolls a new version back if its live acceptance has collapsed."""

import logging
import threading
from collections.abc import Callable, Sequence
from itertools import takewhile

from scipy import special

from conf.errors import summary
from datastore.traces.store import TraceStore
from serving.core.status import DrafterStatus
from serving.spec_decode.proposer import MAX_CHILDREN
from training.data.example import Example, no_features
from training.recipes.base import Recipe
from training.release.deployment import ActiveVersion, DeploymentManager

log = logging.getLogger(__name__)

POLL_SECONDS = 2
CANARY_TOKENS = 2000  # live tokens that a new version drafts before it is left alone
COLLAPSE_RATIO = 0.5  # of the acceptance rate that the previous version would have had
MIN_BASELINE_RATE = 0.05  # stands in for that rate where there was no previous version
SIGNIFICANCE = 0.001
MIN_REPLAYED_TRACES = 3
MAX_REPLAYED_TRACES = 8


class CanaryMonitor:
    """Compares a new version's live acceptance rate with its baseline, the previous version.

    The new version is measured as it is served, so a fault in serving counts against it. The
    baseline is replayed on the same requests, so a shift in traffic, which both suffer, does not.
    """

    def __init__(
        self,
        deployment: DeploymentManager,
        recipes: Sequence[Recipe],
        store: TraceStore,
        drafter_status: Callable[[], DrafterStatus],
    ) -> None:
        self._deployment = deployment
        self._recipes = {recipe.drafter_spec.name: recipe for recipe in recipes}
        self._store = store
        self._drafter_status = drafter_status
        self._baseline: ActiveVersion | None = None  # None unless a version is being watched
        self._trace_before_swap: str | None = None
        self._last_replay = (0, "")  # the live tokens and the newest trace at that time
        self.error: str | None = None
        self._attempt(deployment.sync)
        self._watched = deployment.active

    def run(self, stop: threading.Event) -> None:
        """Call `check` periodically until stopped.

        This gets a thread of its own, since the trainer may give way to requests for a long time.
        """
        while not stop.wait(POLL_SECONDS):
            self._attempt(self.check)

    def check(self) -> None:
        """Serve what the registry names, and roll it back if it is new and has collapsed."""
        self._deployment.sync()
        active = self._deployment.active
        if active is not self._watched:
            newest = self._store.newest(1)
            self._trace_before_swap = newest[0].id if newest else None
            self._baseline = self._watched if active.version else None
            self._watched = active
        if self._baseline is None or self._deployment.pinned:
            return

        live = self._drafter_status()
        hits, trials = live["right"], live["asked"]
        # No baseline's rate is above 1, so most versions are cleared without a replay.
        if live["version"] == active.version and _has_collapsed(hits, trials, baseline_rate=1):
            rate = self._replay_baseline(self._baseline, trials)
            if rate and _has_collapsed(hits, trials, rate):
                reason = (
                    f"it guessed {hits} of {trials} live tokens,"
                    f" where the previous version would have guessed {rate:.0%}"
                )
                if self._deployment.roll_back(active, reason, self._baseline.version):
                    self._watched = self._deployment.active
                    self._baseline = None
        if trials >= CANARY_TOKENS:
            self._baseline = None

    def _replay_baseline(self, baseline: ActiveVersion, trials: int) -> float | None:
        """Return how often the baseline's proposals had the next token, since the swap.

        Return None if there are too few traces, or nothing has happened since the last replay.
        """
        newest = self._store.newest(MAX_REPLAYED_TRACES)
        traces = list(takewhile(lambda trace: trace.id != self._trace_before_swap, newest))
        if len(traces) < MIN_REPLAYED_TRACES or self._last_replay == (trials, traces[0].id):
            return None
        self._last_replay = (trials, traces[0].id)
        if baseline.kind != self._watched.kind:  # the gate chose it for its cost, not for its hits
            return MIN_BASELINE_RATE
        recipe = self._recipes[baseline.kind]
        get = self._store.features.get
        loaded = (
            Example.of(trace, get(trace.id) if recipe.reads_features else no_features(trace))
            for trace in traces
        )
        examples = [example for example in loaded if example and example.size > 0]
        evaluate = recipe.evaluator(baseline.weights)
        positions = sum(example.size for example in examples)
        hits = sum(int((evaluate(example, 1) < MAX_CHILDREN).sum()) for example in examples)
        rate = hits / max(positions, 1)
        return rate if baseline.weights else max(rate, MIN_BASELINE_RATE)

    def _attempt(self, work: Callable[[], None]) -> None:
        """Do the work, and record any failure. The drafter stays until MLflow or Redis is back."""
        try:
            work()
            if self.error:
                log.info("The registry is being followed again")
            self.error = None
        except Exception as error:
            if not self.error:
                log.warning("The drafter cannot be kept up to date for now: %s", summary(error))
            self.error = summary(error)


def _has_collapsed(hits: int, trials: int, baseline_rate: float) -> bool:
    """Run a one-sided binomial test against COLLAPSE_RATIO of the baseline's rate."""
    return bool(special.bdtr(hits, trials, COLLAPSE_RATIO * baseline_rate) < SIGNIFICANCE)
