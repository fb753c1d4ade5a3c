"""Which drafter each replica is to serve: a new one goes to one replica first."""

import time

from serving.models.draft.drafter import DrafterWeights
from training.release.canary import CANARY_TOKENS


class Rollout:
    """Only a version newer than any before goes on trial. The champion at start-up, a rollback and
    a pin reach every replica at once. The steward judges the trial, and ends a bad one."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._deadline = seconds, 0.0
        self._newest: int | None = None
        self.settled: DrafterWeights | None = None
        self.on_trial: DrafterWeights | None = None

    @property
    def started(self) -> bool:
        return self._newest is not None

    def drafter_for(self, first: bool) -> DrafterWeights | None:
        return self.on_trial if first and self.on_trial else self.settled

    def serve(self, drafter: DrafterWeights | None) -> None:
        version = (drafter.version or 0) if drafter else 0
        if self.on_trial and self.on_trial.version == version:
            return
        if self._newest is not None and version > self._newest:
            # One that was still on trial has served a whole round with no rollback.
            self.settled, self.on_trial = self.on_trial or self.settled, drafter
            self._deadline = time.monotonic() + self._seconds
        else:
            self.settled, self.on_trial = drafter, None
        self._newest = max(version, self._newest or 0)

    def review(self, version: int | None, asked: int) -> None:
        """Takes the first replica's figures."""
        trial = self.on_trial
        if trial and version == trial.version and (asked >= CANARY_TOKENS or self._is_overdue()):
            self.settled, self.on_trial = trial, None

    def _is_overdue(self) -> bool:
        return time.monotonic() >= self._deadline
