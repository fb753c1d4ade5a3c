"""Decides how many steps to train for: what the traffic has earned, until a plateau."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from conf.schema import TrainConfig
from datastore.records import Trace
from training.data.drift import DriftDetector
from training.data.replay_buffer import MAX_TRAINING_TRACES
from training.state_store import TrainerStateStore

MIN_ROUND_STEPS = 32
MAX_PENDING_STEPS = 4096  # a trainer that has fallen further behind drops the rest


@dataclass
class Progress:
    """The counters that outlast a restart. Their names are the keys of the stored file."""

    steps: int = 0
    owed: float = 0.0  # pending steps: earned by the traces so far, and not yet taken
    traces: int = 0
    last_trace: str | None = None  # the id of the newest trace that has been counted
    unjudged: int = 0  # steps since the last candidate
    fruitless: int = 0  # steps since the last promotion or waking
    wake_at: int | None = None  # on a plateau: the number of traces that ends it
    shifts: int = 0  # in the kind of traffic
    promoted: int = 0
    declined: int = 0
    start_tried: str | None = None  # the train.start that has been put to the gate
    candidates: list[dict[str, Any]] = field(default_factory=list)  # the latest, for the status


class TrainingBudget:
    """Grants each trace the steps that pass over it `epochs` times.

    After `patience` steps with no promotion, the trainer sleeps until the traffic shifts or there
    is twice as much of it.
    """

    def __init__(self, state_store: TrainerStateStore, config: TrainConfig, kind: str = "") -> None:
        """`kind` is as for the state store."""
        self._state_store = state_store
        self._kind = kind
        self._config = config
        self._saved = Progress(**state_store.read_progress(kind) or {})
        self.progress = replace(self._saved)
        self.drift = DriftDetector()

    @property
    def asleep(self) -> bool:
        return self.progress.wake_at is not None

    def has_work(self, catching_up: bool) -> bool:
        """Tell whether a round is due.

        When catching up, even one step is worth a round, or just the gate that a stop cut off.
        """
        if self.asleep:
            return False
        if catching_up:
            return self.progress.owed >= 1 or self.progress.unjudged > 0
        return self.progress.owed >= MIN_ROUND_STEPS

    def round_steps(self) -> int:
        """Return the most steps that the next round may take.

        Rounds double, so the first drafter comes soon and later ones are worth a version.
        """
        return min(max(self.progress.steps, MIN_ROUND_STEPS), self._config.round_steps)

    def add_trace(self, trace: Trace, positions: int) -> None:
        """Count a trace that adds this many positions to learn from."""
        progress = self.progress
        shifted = self.drift.add(trace)
        self.earn(positions)
        progress.last_trace = trace.id
        progress.traces += 1
        if shifted:
            progress.shifts += 1
        if shifted or progress.traces == progress.wake_at:
            self.wake()
        # A restart reads the store from its start. The saved counters cover all up to this trace.
        if trace.id == self._saved.last_trace:
            self.progress = replace(self._saved)

    def earn(self, positions: int) -> None:
        earned = positions * self._config.epochs / self._config.batch_tokens
        self.progress.owed = min(self.progress.owed + earned, MAX_PENDING_STEPS)

    def record_step(self) -> None:
        self.progress.steps += 1
        self.progress.unjudged += 1
        self.progress.fruitless += 1
        self.progress.owed -= 1

    def record_candidate(self, promoted: bool, improved: bool = False) -> None:
        """Count the gate's decision, and go to sleep if patience has run out.

        A candidate has `improved` if it is the best of its kind, even if another kind is faster.
        """
        progress = self.progress
        progress.unjudged = 0
        if promoted:
            progress.promoted += 1
        else:
            progress.declined += 1
        if promoted or improved:
            self.wake()
        elif progress.fruitless >= self._config.patience:
            progress.wake_at = progress.traces + min(progress.traces, MAX_TRAINING_TRACES)

    def wake(self) -> None:
        self.progress.fruitless = 0
        self.progress.wake_at = None

    def save(self) -> None:
        self._state_store.write_progress(asdict(self.progress), self._kind)
