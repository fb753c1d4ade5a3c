"""Three ways to choose what the target leaves out when it drafts for itself."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from serving.core.sequence import SequenceState
from serving.spec_decode.baselines.neural.partial_passes import every_exit, least_missed
from serving.spec_decode.baselines.neural.self_draft import SPARE_PAGES, SelfDraftProposer
from serving.spec_decode.context import ProposerContext

SKIPPED_SHARE = 0.45

Mask = NDArray[np.bool]


def _both_sublayers(layers: Any) -> frozenset[int]:
    return frozenset(2 * int(layer) + part for layer in layers for part in (0, 1))


class SwiftProposer(SelfDraftProposer):
    """SWIFT: each step scores one more set of sublayers, by how many recent tokens it would have
    got right. Most are random, and now and then a Gaussian process proposes one."""

    name = "searched_skips"
    GOOD_ENOUGH, MOST_TRIALS, PATIENCE, BAYESIAN_EVERY = 0.93, 1000, 300, 25

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._random, sublayers = np.random.default_rng(0), 2 * ctx.target.spec.num_layers
        self._size = max(sublayers - 4, 1)  # the first layer and the last always run
        count = min(round(SKIPPED_SHARE * sublayers), self._size)
        self._first = np.zeros(self._size, bool)
        self._first[np.linspace(0, self._size - 1, count).round().astype(int)] = True
        self.masks: list[Mask] = []
        self.scores: list[float] = []
        self.skipped = self._sublayers(self._first)

    def adapt(self, seq: SequenceState) -> None:
        trials, best = len(self.scores), int(np.argmax(self.scores or [0]))
        settled = trials >= min(self.MOST_TRIALS, best + self.PATIENCE)
        if settled or max(self.scores, default=0) >= self.GOOD_ENOUGH or seq.generated < 32:
            return
        mask = self._proposal() if trials else self._first
        tokens, segment = self.recent(seq, SPARE_PAGES)
        guesses = self.run(tokens, [segment], self._sublayers(mask))[0].argmax(1).cpu().numpy()
        self.masks.append(mask)
        self.scores.append(float(np.mean(guesses[-32:] == seq.tokens[-32:])))
        self.skipped = self._sublayers(self.masks[int(np.argmax(self.scores))])

    def _sublayers(self, mask: Mask) -> frozenset[int]:
        return frozenset((np.flatnonzero(mask) + 2).tolist())

    def _proposal(self) -> Mask:
        if len(self.scores) % self.BAYESIAN_EVERY:
            return self._random.permutation(self._first)
        seen, scores = np.array(self.masks[-256:], float), np.array(self.scores[-256:])
        others = self._random.permuted(np.tile(self._first, (256, 1)), axis=1)

        def kernel(rows: Any) -> NDArray[np.float64]:
            return np.exp(-4 * (self._first.sum() - rows @ seen.T) / self._size)

        weights = np.linalg.solve(kernel(seen) + 0.2 * np.eye(len(seen)), kernel(others).T)
        doubt = np.sqrt(np.maximum(1 - (kernel(others).T * weights).sum(0), 0))
        return others[np.argmax((scores - scores.mean()) @ weights + scores.std() * doubt)]


class ClaspProposer(SelfDraftProposer):
    """CLaSp: every few steps, the layers that the newest token would miss the least."""

    name = "planned_skips"
    EVERY = 8

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        layers, self._steps = ctx.target.spec.num_layers, 0
        self._count = min(round(SKIPPED_SHARE * layers), self.scratch_slots - 1)
        self.skipped = _both_sublayers(np.linspace(1, layers - 2, self._count).round())

    def adapt(self, seq: SequenceState) -> None:
        if self._steps % self.EVERY == 0:
            place = seq.tokens[-1], seq.pages, seq.computed, self._count
            layers = self.model.executor.call(least_missed, self.model, self.ctx.cache.kv, *place)
            self.skipped = _both_sublayers(layers)
        self._steps += 1


class DelProposer(SelfDraftProposer):
    """DEL: the exit and the length that give the most tokens for each layer run, by how often each
    layer has lately agreed with the last."""

    name = "early_exit"
    EVERY, MEMORY = 32, 0.8

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._layers, self._steps = ctx.target.spec.num_layers, 0
        self._agreed, self._seen = np.zeros(max(self._layers - 1, 1)), 0.0
        self.choose(np.linspace(0, 0.9, len(self._agreed)))

    def adapt(self, seq: SequenceState) -> None:
        if self._steps % self.EVERY == 0:
            window = self.recent(seq, 1)
            found = self.model.executor.call(
                every_exit, self.model, self.ctx.cache.kv, *window
            ).cpu()
            agreed = (found[: len(self._agreed)] == found[-1]).sum(1).numpy()
            self._agreed = self.MEMORY * self._agreed + agreed
            self._seen = self.MEMORY * self._seen + found.shape[1]
            self.choose(self._agreed / (self._seen + 1))
        self._steps += 1

    def choose(self, agreement: NDArray[np.float64]) -> None:
        lengths, exits = np.arange(1, self.ctx.config.depth + 1), np.arange(1, len(agreement) + 1)
        tokens = 1 + np.cumsum(agreement[:, None] ** lengths, 1)
        worth = tokens / (exits[:, None] * lengths + self._layers)
        row, column = divmod(int(worth.argmax()), len(lengths))
        self.skipped, self.depth = _both_sublayers(range(row + 1, self._layers)), column + 1
