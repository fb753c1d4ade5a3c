"""Trains one kind of drafter."""

import math
from functools import cache, partial

from torch import Tensor

from training.budget import TrainingBudget
from training.checkpoint import CheckpointManager, TrainState
from training.context import TrainerContext
from training.data.example import Example
from training.data.replay_buffer import ReplayBuffer
from training.evaluation import Evaluator, Ranks
from training.recipes.base import Recipe, Tensors
from training.release.deployment import ActiveVersion
from training.worker import FROZEN, TRAINABLE
from training.worker_group import WorkerGroup

RanksByTrace = dict[str, Ranks]


class Learner:
    """Holds a kind's recipe, budget and checkpoint, and while it is its turn, the workers."""

    def __init__(self, recipe: Recipe, replay: ReplayBuffer, context: TrainerContext) -> None:
        self.recipe = recipe
        self.kind = recipe.drafter_spec
        suffix = self.kind.fingerprint.removeprefix(self.kind.target.fingerprint)
        suffix = suffix if self.kind.small_is_sibling else ""
        self.budget = TrainingBudget(context.state_store, recipe.config, suffix)
        self.checkpoints = CheckpointManager(context.state_store, recipe.config, suffix)
        self.seconds = 0.0  # of its rounds
        self.parent: ActiveVersion | None = None  # what the workers' weights descend from
        self._replay = replay
        self._context = context
        self._workers: WorkerGroup | None = None
        self._parent_ranks: tuple[int | None, RanksByTrace] = None, {}

    def start_round(self, parent: ActiveVersion) -> None:
        """Have the workers hold the checkpoint that descends from `parent`, or else `parent`."""
        if self._workers is None:
            self._workers = WorkerGroup(self.recipe, self._context.remote_workers)
            self.parent = None
        if self.parent is None or self.parent.version != parent.version:
            state = self.checkpoints.load(parent.version)
            if state is None:
                trainable, frozen = self.recipe.init_tensors(parent.weights, self._replay)
                state = TrainState({TRAINABLE: trainable, FROZEN: frozen}, steps=0, tenants=[])
            self._replay.tenants.update(state.tenants)
            self._workers.load_state_dict(state.tensors, state.steps, self.recipe.config.zero)
        self.parent = parent
        frozen = self.recipe.refresh_frozen(self._workers.rank0.frozen, self._replay)
        self._workers.set_frozen(frozen)

    def train_step(self) -> float | None:
        """Take a step and return its loss, unless none is owed or there is nothing to train on."""
        workers = self._workers
        assert workers is not None
        if self.budget.progress.owed < 1:
            return None
        positions = math.ceil(self.recipe.config.batch_tokens / workers.world_size)
        draw = partial(self.recipe.batch, workers.rank0.frozen, self._replay, positions)
        batches = [draw()]
        with self._replay.deferring_features():
            batches += [draw() for _ in range(1, workers.world_size)]
        if not all(batches):
            return None
        loss = workers.train_step(batches)
        self.budget.record_step()
        return loss

    def candidate(self) -> dict[str, Tensor]:
        assert self._workers is not None
        return self._workers.rank0.candidate()

    def save(self) -> None:
        if self.parent and self._workers and self._workers.rank0.steps:
            tenants = self._replay.tenants
            self.checkpoints.save(self._workers, champion=self.parent.version, tenants=tenants)
        self.budget.save()

    def give_up_workers(self) -> None:
        """Let another kind use the workers. The next round starts from the checkpoint."""
        self._workers = None

    def evaluator(self, weights: Tensors | None, known: RanksByTrace) -> Evaluator:
        """Make an evaluator that adds to the `known` results, and repeats none of them."""
        build = cache(lambda: self.recipe.evaluator(weights))

        def evaluate(example: Example, depth: int) -> Ranks:
            if example.trace.id not in known:
                known[example.trace.id] = build()(example, depth)
            return known[example.trace.id]

        return evaluate

    def evaluator_of(self, version: ActiveVersion) -> Evaluator:
        """Make a version's evaluator. Its results are kept from one gate to the next."""
        number, known = self._parent_ranks
        held_out = {entry.trace.id for entry in self._replay.held_out}
        known = {id_: known[id_] for id_ in known.keys() & held_out}
        self.remember(version, known if number == version.version else {})
        return self.evaluator(version.weights, self._parent_ranks[1])

    def remember(self, version: ActiveVersion, results: RanksByTrace) -> None:
        self._parent_ranks = version.version, results
