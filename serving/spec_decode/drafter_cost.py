"""Running estimates of what a drafter's time costs."""

from serving.core.sequence import SequenceState

DECAY = 0.97  # of the past, at the end of each reply
ASSUMED_REPLY = 128  # tokens, until one has ended

PASS_RATE = 0.01  # at which a pass replaces the earlier ones
PRIOR_VARIANCE = 1.0  # of the rows, at which the passes count for as much as the prior

STEP_RATE = 0.03  # at which a step replaces the earlier ones
ASSUMED_SPEED_UP = 2.0


class PassCost:
    """Fits a line to the time of a drafter's passes by their rows, in one-row target passes."""

    def __init__(self, fixed: float, per_row: float) -> None:
        """These stand until a pass has been timed, and their ratio is the slope's prior."""
        self.fixed = fixed
        self.per_row = per_row
        self._prior_ratio = fixed / per_row
        self._passes = 0
        self._mean_rows = self._mean_time = self._variance = self._covariance = 0.0

    def add(self, rows: int, time: float) -> None:
        expected = self.fixed + self.per_row * rows
        if time < expected / 2:  # the earlier ones had lost their core
            self._passes = 0
        elif self._passes:
            time = min(time, 2 * expected)
        self._passes += 1
        rate = max(1 / self._passes, PASS_RATE)
        more_rows, more_time = rows - self._mean_rows, time - self._mean_time
        self._mean_rows += rate * more_rows
        self._mean_time += rate * more_time
        self._variance = (1 - rate) * (self._variance + rate * more_rows * more_rows)
        self._covariance = (1 - rate) * (self._covariance + rate * more_rows * more_time)

        prior = self._mean_time / (self._prior_ratio + self._mean_rows)
        slope = (self._covariance + PRIOR_VARIANCE * prior) / (self._variance + PRIOR_VARIANCE)
        self.per_row = min(max(slope, 0), self._mean_time / self._mean_rows)
        self.fixed = self._mean_time - self.per_row * self._mean_rows


class SpeedUp:
    """The engine's speed over plain decoding's in recent steps, which is what its time is worth."""

    def __init__(self) -> None:
        self._tokens = ASSUMED_SPEED_UP
        self._time = 1.0

    @property
    def value(self) -> float:
        return max(self._tokens / self._time, 1)  # the tuner can always decode plainly

    def add(self, tokens: float, time: float) -> None:
        """Record a step's tokens for each sequence, and its time in plain passes."""
        self._tokens += STEP_RATE * (tokens - self._tokens)
        self._time += STEP_RATE * (time - self._time)


class PrefillCost:
    """Amortises the time that a drafter spends on prompts over the tokens of their replies.

    The tuner judges an arm on a few steps. Were those charged for a whole prompt's prefill, an arm
    that is only being tried would look far slower than it is when it drafts the whole reply.
    """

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
