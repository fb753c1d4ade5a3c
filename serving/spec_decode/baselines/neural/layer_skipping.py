"""Three published ways to choose the layers that the target skips when it drafts for itself."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from serving.core.batch import ForwardBatch, Segment
from serving.core.sequence import SequenceState
from serving.spec_decode.baselines.neural.partial_passes import (
    early_exit_tokens,
    plan_skipped_layers,
)
from serving.spec_decode.baselines.neural.self_draft import SPARE_PAGES, SelfDraftProposer
from serving.spec_decode.context import ProposerContext

SKIP_RATIO = 0.45  # of the layers, in SWIFT and CLaSp

Mask = NDArray[np.bool]  # whether each sublayer is skipped, between the first and last layers


class SwiftProposer(SelfDraftProposer):
    """Searches for sublayers to skip, with one trial in each step (SWIFT).

    A set's score is the share of recent tokens that it would have predicted. Most sets are random,
    and now and then Bayesian optimisation chooses one. The first and last layers always run.
    """

    name = "searched_skips"
    SCORED_TOKENS = 32
    TARGET_SCORE = 0.93
    MAX_TRIALS = 1000
    PATIENCE = 300  # trials with no better score
    BAYESIAN_EVERY = 25  # trials
    BAYESIAN_SAMPLES = 256  # the past trials that it fits, and the candidates that it compares

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        sublayers = 2 * ctx.target.spec.num_layers
        size = max(sublayers - 4, 1)
        count = min(round(SKIP_RATIO * sublayers), size)
        self._uniform_mask = np.zeros(size, bool)
        self._uniform_mask[np.linspace(0, size - 1, count).round().astype(int)] = True
        self._masks: list[Mask] = []
        self._scores: list[float] = []
        self._rng = np.random.default_rng(0)
        self.skipped = _sublayers_of_mask(self._uniform_mask)

    def adapt(self, seq: SequenceState) -> None:
        if seq.generated < self.SCORED_TOKENS or self._has_converged():
            return
        mask = self._next_mask()
        self._masks.append(mask)
        self._scores.append(self._score(mask, seq))
        self.skipped = _sublayers_of_mask(self._masks[int(np.argmax(self._scores))])

    def _has_converged(self) -> bool:
        if not self._scores:
            return False
        best = int(np.argmax(self._scores))
        out_of_trials = len(self._scores) >= min(self.MAX_TRIALS, best + self.PATIENCE)
        return out_of_trials or self._scores[best] >= self.TARGET_SCORE

    def _score(self, mask: Mask, seq: SequenceState) -> float:
        tokens, segment = self.recent(seq, SPARE_PAGES)
        logits, _ = self.run(tokens, [segment], _sublayers_of_mask(mask))
        predicted = logits[-self.SCORED_TOKENS :].argmax(1).cpu().numpy()
        return float(np.mean(predicted == seq.tokens[-self.SCORED_TOKENS :]))

    def _next_mask(self) -> Mask:
        if not self._scores:
            return self._uniform_mask
        if len(self._scores) % self.BAYESIAN_EVERY == 0:
            return self._bayesian_mask()
        return self._rng.permutation(self._uniform_mask)

    def _bayesian_mask(self) -> Mask:
        """Return the random mask with the highest upper bound under a Gaussian process."""
        tried = np.array(self._masks[-self.BAYESIAN_SAMPLES :], float)
        scores = np.array(self._scores[-self.BAYESIAN_SAMPLES :])
        copies = np.tile(self._uniform_mask, (self.BAYESIAN_SAMPLES, 1))
        candidates = self._rng.permuted(copies, axis=1)

        def kernel(masks: Mask | NDArray[np.float64]) -> NDArray[np.float64]:
            """Compare each mask with each tried one, by the skips that they do not share."""
            unshared = self._uniform_mask.sum() - masks @ tried.T
            return np.exp(-4 * unshared / len(self._uniform_mask))

        covariance = kernel(candidates).T
        weights = np.linalg.solve(kernel(tried) + 0.2 * np.eye(len(tried)), covariance)
        mean = (scores - scores.mean()) @ weights
        deviation = np.sqrt(np.maximum(1 - (covariance * weights).sum(0), 0))
        return candidates[np.argmax(mean + scores.std() * deviation)]


class ClaspProposer(SelfDraftProposer):
    """Skips the layers that matter least to the newest token, planned every few steps (CLaSp)."""

    name = "planned_skips"
    REPLAN_EVERY = 8  # steps

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        num_layers = ctx.target.spec.num_layers
        self._steps = 0
        self._num_skipped = min(round(SKIP_RATIO * num_layers), self.scratch_slots - 1)
        evenly_spaced = np.linspace(1, num_layers - 2, self._num_skipped).round().astype(int)
        self.skipped = _sublayers_of_layers(evenly_spaced.tolist())

    def adapt(self, seq: SequenceState) -> None:
        if self._steps % self.REPLAN_EVERY == 0:
            self.skipped = _sublayers_of_layers(self._plan(seq))
        self._steps += 1

    def _plan(self, seq: SequenceState) -> list[int]:
        rows, cached = self._num_skipped + 1, seq.computed
        siblings = Segment(seq.pages, cached, rows, trunk=cached, parents=[cached - 1] * rows)
        batch = ForwardBatch([seq.tokens[-1]] * rows, [siblings], logits_indices=())
        return self.model.executor.call(plan_skipped_layers, self.model, self.ctx.cache.kv, batch)


class DelProposer(SelfDraftProposer):
    """Exits early, at the layer and with the draft length that give the most tokens for each layer
    run (Dynamic Exit Layer, DEL).

    Both follow from how often each layer's top token has lately agreed with the last layer's.
    """

    name = "early_exit"
    MEASURE_EVERY = 32  # steps
    DECAY = 0.8  # of the earlier measurements, at each new one

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._num_layers = ctx.target.spec.num_layers
        self._num_exits = max(self._num_layers - 1, 1)
        self._steps = 0
        self._agreed_tokens = np.zeros(self._num_exits)
        self._measured_tokens = 0.0
        self._choose_exit(np.linspace(0, 0.9, self._num_exits))  # until the first measurement

    def adapt(self, seq: SequenceState) -> None:
        if self._steps % self.MEASURE_EVERY == 0:
            self._measure(seq)
            self._choose_exit(self._agreed_tokens / (self._measured_tokens + 1))
        self._steps += 1

    def _measure(self, seq: SequenceState) -> None:
        tokens, segment = self.recent(seq, pages=1)
        batch = ForwardBatch(tokens, [segment], logits_indices=())
        cache = self.ctx.cache.kv
        by_layer = self.model.executor.call(early_exit_tokens, self.model, cache, batch).cpu()
        agreed = (by_layer[: self._num_exits] == by_layer[-1]).sum(1).numpy()
        self._agreed_tokens = self.DECAY * self._agreed_tokens + agreed
        self._measured_tokens = self.DECAY * self._measured_tokens + len(tokens)

    def _choose_exit(self, acceptance_by_exit: NDArray[np.float64]) -> None:
        exits = np.arange(1, self._num_exits + 1)  # each as the number of layers run
        lengths = np.arange(1, self.ctx.config.depth + 1)
        expected_tokens = 1 + np.cumsum(acceptance_by_exit[:, None] ** lengths, 1)
        layers_run = exits[:, None] * lengths + self._num_layers
        row, column = divmod(int((expected_tokens / layers_run).argmax()), len(lengths))
        self.skipped = _sublayers_of_layers(range(exits[row], self._num_layers))
        self.depth = int(lengths[column])


def _sublayers_of_layers(layers: Iterable[int]) -> frozenset[int]:
    return frozenset(2 * layer + part for layer in layers for part in (0, 1))


def _sublayers_of_mask(mask: Mask) -> frozenset[int]:
    return frozenset((np.flatnonzero(mask) + 2).tolist())
