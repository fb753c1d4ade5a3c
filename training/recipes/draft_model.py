"""Distils a small language model (OSD), which may have another vocabulary (OmniDraft)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from conf.errors import UserError
from conf.schema import TrainConfig
from serving.core.batch import ForwardBatch, Segment
from serving.core.noise import SamplingNoise
from serving.models.causal_lm import CausalLM
from serving.models.draft.draft_model import (
    ACCEPTANCE,
    DOWN,
    UP,
    FineTunedWeights,
    acceptance_logits,
    change_shapes,
    layer_shapes,
)
from serving.models.draft.drafter import DrafterSpec
from serving.spec_decode.proposers.token_trie import CANDIDATE_PIECES, top_pieces
from training.data.replay_buffer import Example, ReplayBuffer
from training.recipes.autograd_backend import TrainingBackend, mixed_precision
from training.recipes.base import (
    AcceptanceEvaluator,
    Recipe,
    Tensors,
    as_stored,
    in_float32,
    to_device,
)
from training.recipes.losses import divergence, sharpen
from training.recipes.model_folder import write_model

MERGED_WEIGHT = 0.2  # OmniDraft's, of the loss on a token that takes several pieces


@dataclass(frozen=True)
class Spelled:
    """An example in the small model's pieces."""

    inputs: list[int]
    answers: list[int]  # the pieces that follow the last inputs
    lengths: list[int]  # of each position's token, in answers


class DraftModelRecipe(Recipe):
    def __init__(self, drafter_spec: DrafterSpec, config: TrainConfig, device: str = "cpu") -> None:
        super().__init__(drafter_spec, config, device)
        assert drafter_spec.small is not None
        self._small, self._vocab_mapper = drafter_spec.small, drafter_spec.vocab_mapper
        self._piece_of = torch.tensor(self._vocab_mapper.piece_of, device=device)
        self._frozen = cache(lambda name: self._small.tensor(name).to(device).float())

    def init_tensors(self, start: Tensors | None, replay: ReplayBuffer) -> tuple[Tensors, Tensors]:
        """A version of another rank is merged into the weights, if they are trained in full."""
        shapes, start = change_shapes(self._small.spec, self.config.lora_rank), start or {}
        if {name: tensor.shape for name, tensor in start.items()} == shapes:
            return in_float32(start), {}
        trained = {ACCEPTANCE: torch.zeros(shapes.pop(ACCEPTANCE))}
        generator, merged = torch.Generator().manual_seed(0), FineTunedWeights(self._small, start)
        for name, shape in shapes.items():
            if name.endswith(DOWN):
                trained[name] = torch.randn(shape, generator=generator) * shape[1] ** -0.5
            else:
                trained[name] = torch.zeros(shape) if name.endswith(UP) else merged.tensor(name)
        return in_float32(trained), {}

    def batch(self, fixed: Tensors, replay: ReplayBuffer, positions: int) -> list[Example]:
        return replay.batch(positions, whole=True)  # a part of a reply costs its whole prompt

    def loss(self, trained: Tensors, fixed: Tensors, examples: Sequence[Example]) -> Tensor:
        """OmniDraft's hybrid: the chosen divergence where a token is one piece, and the pieces'
        likelihood where it is several. With one vocabulary, only the first is left."""
        texts = [self._spell(example) for example in examples]
        with mixed_precision(self.device):
            logits, states = self._forward(trained, texts)
        answers = torch.tensor([piece for text in texts for piece in text.answers])
        lengths = torch.tensor([length for text in texts for length in text.lengths])
        whole, single = lengths == 1, (lengths == 1).repeat_interleave(lengths)

        labels = [
            [part[len(part) - len(text.lengths) :] for part in example.labels or ()]
            for example, text in zip(examples, texts, strict=True)
        ]
        ids, probs = (torch.cat(parts)[whole] for parts in zip(*labels, strict=True))
        outputs = self._piece_of[ids]
        buckets = sharpen(probs, self.config.sharpness)
        buckets[:, :-1] *= outputs >= 0
        buckets = functional.normalize(buckets, p=1)
        distilled = divergence(self.config.loss, logits[single], outputs, buckets).sum()
        merged = functional.cross_entropy(logits[~single], answers[~single], reduction="sum")

        best = logits.detach().softmax(1).max(1)
        doubt = functional.binary_cross_entropy_with_logits(
            acceptance_logits(trained[ACCEPTANCE], states.detach(), best.values),
            (best.indices == answers).float(),
            reduction="sum",
        )
        return distilled + MERGED_WEIGHT * merged + doubt / states.shape[1] ** 0.5

    def weights(self, trained: Tensors, fixed: Tensors) -> dict[str, Tensor]:
        return as_stored(trained)

    def evaluator(self, weights: Tensors | None) -> AcceptanceEvaluator:
        """A token counts if each of its pieces is the first choice. That is exact for one
        vocabulary. Across two, serving also gains where another split spells the same text."""
        changes = in_float32(to_device(weights or {}, self.device))

        @torch.no_grad()
        def accepted(example: Example, depth: int) -> int:
            text, trace = self._spell(example), example.trace
            with self.on_device(), mixed_precision(self.device):
                logits = self._forward(changes, [text])[0]
            probs, pieces = (
                t.cpu().numpy()
                for t in logits.softmax(1).topk(min(CANDIDATE_PIECES, logits.shape[1]))
            )
            total, run, row = 0, 0, 0
            for position, length in enumerate(text.lengths, len(trace.tokens) - len(text.lengths)):
                noise = trace.temperature, trace.seed, position
                steps = (
                    top_pieces(pieces[i], probs[i], self._vocab_mapper, SamplingNoise(*noise))
                    for i in range(row, row + length)
                )
                right = [next(iter(step)) for step in steps] == text.answers[row : row + length]
                run = run + 1 if right and np.isfinite(probs[row, 0]) else 0
                total, row = total + min(run, depth), row + length  # the chains that get this far
            return total

        return accepted

    def export(self, weights: Tensors, folder: Path, adapter: int | None) -> None:
        if adapter:
            raise UserError("a draft.model has no adapters")
        write_model(self._small, weights, folder)

    def _spell(self, example: Example) -> Spelled:
        """Where the model's context is too short, the text loses its start."""
        tokens, context = example.tokens.tolist(), self._small.spec.context
        lengths = [len(self._vocab_mapper.pieces(token)) for token in tokens[example.first + 2 :]]
        fitting = sum(end <= context for end in accumulate(reversed(lengths)))
        lengths, pieces = lengths[-fitting:], self._vocab_mapper.translate(tokens)[-context - 1 :]
        return Spelled(pieces[:-1], pieces[-sum(lengths) :], lengths)

    def _forward(self, changes: Tensors, texts: Sequence[Spelled]) -> tuple[Tensor, Tensor]:
        """The logits and the state before each answer."""
        spec = self._small.spec
        frozen = {name: self._frozen(name) for name in self._small.files if name not in changes}
        low_rank = {
            frozen[name]: (changes[name + UP], changes[name + DOWN])
            for name in layer_shapes(spec)
            if name + UP in changes
        }
        backend = TrainingBackend(low_rank, self.device)
        model = CausalLM(FineTunedWeights(self._small, {**frozen, **changes}), backend)
        sizes = [len(text.inputs) for text in texts]
        logits_indices = [
            row
            for text, end in zip(texts, accumulate(sizes), strict=True)
            for row in range(end - len(text.answers), end)
        ]
        logits, features = model.forward(
            ForwardBatch(
                [piece for text in texts for piece in text.inputs],
                [Segment(range(size), 0, size, size) for size in sizes],
                logits_indices,
            ),
            model.new_cache(0, max(sizes)),
        )
        return logits, spec.last_hidden_state(features)[logits_indices]
