"""Detects a shift in the kind of traffic, whichever drafter is in use."""

import numpy as np
from numpy.typing import NDArray

from datastore.records import Trace
from serving.models.draft.topic_router import hashed_features

RECENT_CONVERSATIONS = 32
REFERENCE_CONVERSATIONS = 256
SHIFT_SCORE = 6.0


class DriftDetector:
    """A two-sample test on the texts' hashed features.

    It compares the newest conversations with a reference: the first ones since the last shift.
    The reference does not move, so that a slow drift adds up too.
    """

    def __init__(self) -> None:
        self._recent: dict[int, NDArray[np.float32]] = {}  # by conversation, oldest first
        self._reference: list[NDArray[np.float32]] = []
        self.score = 0.0  # the squared distance of the two means; sampling noise gives about 1

    def add(self, trace: Trace) -> bool:
        """Update the score with a trace, and tell whether the traffic has just shifted."""
        self._recent[trace.conversation] = hashed_features(trace.tenant, trace.tokens)
        if len(self._recent) > RECENT_CONVERSATIONS:
            oldest = self._recent.pop(next(iter(self._recent)))
            if len(self._reference) < REFERENCE_CONVERSATIONS:
                self._reference.append(oldest)
        if len(self._reference) < RECENT_CONVERSATIONS:
            return False

        recent = np.stack(list(self._recent.values()))
        reference = np.stack(self._reference)
        distance = np.square(recent.mean(0) - reference.mean(0)).sum()
        variance = sum(sample.var(0, ddof=1).sum() / len(sample) for sample in (recent, reference))
        self.score = float(distance / (variance + 1e-4))
        shifted = self.score > SHIFT_SCORE
        if shifted:
            self._recent.clear()
            self._reference.clear()
        return shifted
