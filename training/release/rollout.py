"""Decides which version each replica serves: a new one goes to one canary replica first."""

import time

from serving.models.draft.drafter import DrafterWeights
from training.release.canary import CANARY_TOKENS


class Rollout:
    """Serves a version that is newer than any before on the first replica only, for a while.

    The champion at start-up, a rollback and a pin reach every replica at once.
    The trainer's `CanaryMonitor` watches the canary, and rolls a bad one back.
    """

    def __init__(self, seconds: float) -> None:
        self._max_seconds = seconds
        self._deadline = 0.0
        self._newest_version: int | None = None
        self._stable: DrafterWeights | None = None
        self._canary: DrafterWeights | None = None

    @property
    def started(self) -> bool:
        """Whether `serve` has been called. Until then, replicas keep what they have."""
        return self._newest_version is not None

    def drafter_for(self, first: bool) -> DrafterWeights | None:
        """Return what the first replica should serve, or what the others should."""
        return self._canary if first and self._canary else self._stable

    def serve(self, drafter: DrafterWeights | None) -> None:
        """Start to roll out what the trainer has deployed."""
        version = (drafter.version or 0) if drafter else 0
        pinned = drafter is not None and drafter.pinned
        if not pinned and self._canary and self._canary.version == version:
            return
        if not pinned and self._newest_version is not None and version > self._newest_version:
            # An earlier canary has now served for a whole round with no rollback.
            self._stable = self._canary or self._stable
            self._canary = drafter
            self._deadline = time.monotonic() + self._max_seconds
        else:
            self._stable = drafter
            self._canary = None
        self._newest_version = max(version, self._newest_version or 0)

    def review(self, version: int | None, asked: int) -> None:
        """Send the canary to all replicas once it has drafted enough tokens, or its time is up.

        The arguments are from the first replica's `DrafterStatus`.
        """
        if self._canary is None or self._canary.version != version:
            return
        if asked >= CANARY_TOKENS or time.monotonic() >= self._deadline:
            self._stable = self._canary
            self._canary = None
