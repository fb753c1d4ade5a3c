"""How much training the traffic has earned, and whether more of it is still worth the time."""

from dataclasses import asdict, dataclass, replace

from conf.schema import TrainConfig
from datastore.records import Trace
from training.data.drift import Drift
from training.data.replay_buffer import MAX_TRAINING
from training.state_store import TrainerStateStore

SHORTEST_ROUND = 32  # steps
MOST_OWED = 4096  # steps; a trainer that has fallen further behind forgives the rest


@dataclass
class Progress:
    steps: int = 0
    owed: float = 0.0  # steps that the traces so far have earned and not had
    traces: int = 0
    last_trace: str | None = None
    unjudged: int = 0  # steps since the last candidate
    fruitless: int = 0  # steps since the last promotion or waking
    wake_at: int | None = None  # on a plateau: the number of traces that ends it
    shifts: int = 0
    promoted: int = 0
    declined: int = 0
    start_tried: str | None = None


class TrainingBudget:
    """Each trace earns the steps that pass over it `epochs` times. After `patience` steps with no
    promotion the trainer sleeps, until the traffic shifts or there is twice as much of it."""

    def __init__(self, state_store: TrainerStateStore, config: TrainConfig) -> None:
        self._state_store, self._config, self.drift = state_store, config, Drift()
        self._saved = Progress(**state_store.read_progress() or {})
        self.progress = replace(self._saved)

    @property
    def asleep(self) -> bool:
        return self.progress.wake_at is not None

    def add(self, trace: Trace, positions: int) -> None:
        progress, shifted = self.progress, self.drift.add(trace)
        earned = positions * self._config.epochs / self._config.batch_tokens
        progress.owed, progress.last_trace = min(progress.owed + earned, MOST_OWED), trace.id
        progress.traces += 1
        progress.shifts += shifted
        if shifted or progress.traces == progress.wake_at:
            self.wake()
        if trace.id == self._saved.last_trace:  # an earlier process has accounted for all so far
            vars(progress).update(vars(self._saved))

    def stepped(self) -> None:
        self.progress.steps += 1
        self.progress.unjudged += 1
        self.progress.fruitless += 1
        self.progress.owed -= 1

    def has_work(self, hurry: bool) -> bool:
        """In a hurry, even a few steps are worth a round, or just the gate that a stop cut off."""
        progress = self.progress
        return not self.asleep and (
            progress.owed >= SHORTEST_ROUND
            or (hurry and (progress.owed >= 1 or progress.unjudged > 0))
        )

    def round_steps(self) -> int:
        """Rounds double, so the first drafter comes soon and later ones are worth a version."""
        return min(max(self.progress.steps, SHORTEST_ROUND), self._config.round_steps)

    def judged(self, promoted: bool) -> None:
        progress = self.progress
        progress.unjudged = 0
        progress.promoted += promoted
        progress.declined += not promoted
        if promoted:
            self.wake()
        elif progress.fruitless >= self._config.patience:
            progress.wake_at = progress.traces + min(progress.traces, MAX_TRAINING)

    def wake(self) -> None:
        self.progress.fruitless, self.progress.wake_at = 0, None

    def save(self) -> None:
        self._state_store.write_progress(asdict(self.progress))
