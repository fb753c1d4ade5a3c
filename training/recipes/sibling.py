"""Distils a sibling (OSD), and evaluates it as it is served: rounded, on the serving kernels."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch

from conf.schema import EngineConfig, TrainConfig
from serving.core.batch import ForwardBatch, Segment, pages_for
from serving.core.noise import SamplingNoise
from serving.models.draft.draft_model import ACCEPTANCE
from serving.models.draft.shapes import Shapes
from serving.models.draft.sibling.model import LOGIT_GAIN, SiblingBuilder, SiblingModel
from serving.ops.select import select_backend
from serving.sampling.host import likeliest
from serving.spec_decode.proposers.staged.sibling import PROMPT_WINDOWS
from serving.spec_decode.proposers.top_tokens import NEGLIGIBLE, NOISE_CANDIDATES
from training.data.example import Example
from training.evaluation import MISS, Evaluator, Ranks, chain_ranks
from training.recipes.base import Tensors
from training.recipes.draft_model import DraftModelRecipe

MAX_CONTEXT = 1280  # of an evaluation
CHUNK_TOKENS = 128  # in one pass of an evaluation


class SiblingRecipe(DraftModelRecipe):
    """A draft model's recipe, with no acceptance head: the calibrator does that job."""

    logit_gain = LOGIT_GAIN

    @staticmethod
    def adapt(config: TrainConfig) -> TrainConfig:
        """Scale the settings, which suit a head that starts from nothing and is cheap to train."""
        return replace(
            config,
            epochs=config.epochs / 6,
            batch_tokens=2 * config.batch_tokens,
            learning_rate=6 * config.learning_rate,
            patience=max(config.patience // 3, 1),
        )

    @property
    def prompt_window(self) -> int:
        """It is served on the end of a prompt, which on a CPU is usually the shortest window."""
        return PROMPT_WINDOWS[0 if self.device == "cpu" else -1]

    def evaluator(self, weights: Tensors | None) -> Evaluator:
        context = min(self._small.spec.context, MAX_CONTEXT)
        model = self._builder.build(weights or {}, pages_for(context), context)

        def evaluate(example: Example, depth: int) -> Ranks:
            return chain_ranks(_next_ranks(model, example, context), depth)

        return evaluate

    @cached_property
    def _builder(self) -> SiblingBuilder:
        threads = torch.get_num_threads()
        config = EngineConfig(backend="cuda" if self.device == "cuda" else "cpu", threads=threads)
        backend = select_backend(config, self._small.spec.head_dim)
        torch.set_num_threads(threads)
        return SiblingBuilder(self._small, backend, self.target_head.spec.vocab_size)

    def _shapes(self) -> Shapes:
        return {name: shape for name, shape in super()._shapes().items() if name != ACCEPTANCE}


def _next_ranks(model: SiblingModel, example: Example, context: int) -> Sequence[int]:
    """Rank the true token at each position. Those before the end's `context` tokens are misses."""
    trace = example.trace
    tokens = trace.tokens[-context - 1 :]
    skipped = len(trace.tokens) - len(tokens)
    first = max(len(tokens) - 1 - example.size, 0)  # the first row whose logits are needed
    ranks = [MISS] * (example.size - (len(tokens) - 1 - first))
    for start in range(0, len(tokens) - 1, CHUNK_TOKENS):
        end = min(start + CHUNK_TOKENS, len(tokens) - 1)
        rows = range(max(first, start), end)
        segment = Segment(range(pages_for(end)), start, end - start, trunk=end)
        batch = ForwardBatch(tokens[start:end], [segment], [row - start for row in rows])
        for row, scores in zip(rows, model.forward(batch), strict=True):
            noise = SamplingNoise(trace.temperature * LOGIT_GAIN, trace.seed, skipped + row + 1)
            order = noise.rank(likeliest(scores, NEGLIGIBLE, NOISE_CANDIDATES))
            ranks.append(order.index(tokens[row + 1]) if tokens[row + 1] in order else MISS)
    return ranks
