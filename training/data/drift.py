"""Notices when the traffic has become another kind, whichever drafter is in use."""

import numpy as np
from numpy.typing import NDArray

from datastore.records import Trace
from serving.models.draft.topic_router import hashed_features

RECENT, USUAL = 32, 256  # conversations
SHIFT = 6.0


class Drift:
    """A two-sample test on the texts' signatures: the newest conversations against the first ones
    since the last shift. Those stay, so that a slow drift adds up too."""

    def __init__(self) -> None:
        self._recent: dict[int, NDArray[np.float32]] = {}
        self._usual: list[NDArray[np.float32]] = []
        self.score = 0.0  # the squared distance of the two means; chance alone gives about 1

    def add(self, trace: Trace) -> bool:
        """True at a shift."""
        self._recent[trace.conversation] = hashed_features(trace.tenant, trace.tokens)
        if len(self._recent) > RECENT:
            oldest = self._recent.pop(next(iter(self._recent)))
            self._usual += [oldest] * (len(self._usual) < USUAL)
        if len(self._usual) < RECENT:
            return False
        recent, usual = np.stack(list(self._recent.values())), np.stack(self._usual)
        prob = sum(side.var(0, ddof=1).sum() / len(side) for side in (recent, usual))
        self.score = float(np.square(recent.mean(0) - usual.mean(0)).sum() / (prob + 1e-4))
        if self.score > SHIFT:
            self._recent, self._usual = {}, []
        return self.score > SHIFT
