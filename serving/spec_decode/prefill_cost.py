"""Amortises the time that a drafter spends on prompts over the tokens of their replies.

The tuner judges an arm on a few steps. Were those charged for a whole prompt's prefill, an arm that
is only being tried would look far slower than it is when it drafts the whole reply.
"""

from serving.core.sequence import SequenceState

DECAY = 0.97  # of the past, at the end of each reply
ASSUMED_REPLY = 128  # tokens, until one has ended


class PrefillCost:
    def __init__(self) -> None:
        self._by_sequence: dict[SequenceState, float] = {}
        self._unreported_seconds = 0.0
        # Decayed sums over the replies that have ended:
        self._seconds = 0.0
        self._tokens = 0.0
        self._replies = 0.0

    @property
    def reply_tokens(self) -> float:
        """The mean length of recent replies."""
        return self._tokens / self._replies if self._replies else ASSUMED_REPLY

    @property
    def seconds_per_token(self) -> float:
        return self._seconds / self._tokens if self._tokens else 0.0

    def add(self, seq: SequenceState, seconds: float) -> None:
        """Record prefill for a sequence. One that needed none counts too, with 0 seconds."""
        self._by_sequence[seq] = self._by_sequence.get(seq, 0.0) + seconds
        self._unreported_seconds += seconds

    def take_seconds(self) -> float:
        """Return the time spent on prefill since the last call."""
        seconds, self._unreported_seconds = self._unreported_seconds, 0.0
        return seconds

    def release(self, seq: SequenceState) -> None:
        if seq in self._by_sequence:
            self._seconds = DECAY * self._seconds + self._by_sequence.pop(seq)
            self._tokens = DECAY * self._tokens + seq.generated
            self._replies = DECAY * self._replies + 1
