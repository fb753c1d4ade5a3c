"""Distils a small language model (OSD), which may have another vocabulary (OmniDraft).

The small model's tokens are called *pieces*, to tell them from the target's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path

import torch
from safetensors.torch import save_file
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
from serving.models.draft.shapes import Shapes
from serving.ops.select import has_bfloat16
from serving.spec_decode.proposers.token_trie import candidate_pieces, top_pieces
from training.data.example import Example, Labels
from training.data.replay_buffer import ReplayBuffer
from training.evaluation import MISS, Evaluator, Ranks, chain_ranks
from training.recipes.autograd_backend import AutogradBackend, LoraFactors, mixed_precision
from training.recipes.base import DrafterTensors, Recipe, Tensors, cast_floats, to_device
from training.recipes.losses import divergence, sharpen

MULTI_PIECE_WEIGHT = 0.2  # OmniDraft's, of the loss on a token that takes several pieces


@dataclass(frozen=True)
class TranslatedExample:
    """An example in the small model's vocabulary."""

    inputs: list[int]
    targets: list[int]  # the piece that follows each of the last inputs
    pieces_per_token: list[int]  # how `targets` divides into the positions' tokens


class DraftModelRecipe(Recipe):
    """Fine-tunes the small model's layers, in full or with LoRA, and its acceptance head."""

    reads_features = False
    logit_gain = 1.0

    def __init__(self, drafter_spec: DrafterSpec, config: TrainConfig, device: str = "cpu") -> None:
        super().__init__(drafter_spec, config, device)
        assert drafter_spec.small is not None
        self._small = drafter_spec.small
        self._vocab_mapper = drafter_spec.vocab_mapper
        self._piece_of = torch.tensor(self._vocab_mapper.piece_of, device=device)
        self._base_tensor = cache(self._load_base_tensor)

    @property
    def prompt_window(self) -> int | None:
        """The most pieces that it reads before an example's positions, or None for all."""
        return None

    def init_tensors(self, start: Tensors | None, replay: ReplayBuffer) -> DrafterTensors:
        """Make the tensors to train, from `start` if it has the configured LoRA rank.

        A version of another rank is merged into the weights, if they are trained in full.
        """
        start = start or {}
        shapes = self._shapes()
        if {name: tensor.shape for name, tensor in start.items()} == shapes:
            return DrafterTensors(cast_floats(start, torch.float32), frozen={})
        generator = torch.Generator().manual_seed(0)
        merged = FineTunedWeights(self._small, start)
        trainable = {}
        for name, shape in shapes.items():
            if name.endswith(DOWN):
                trainable[name] = torch.randn(shape, generator=generator) * shape[1] ** -0.5
            elif name.endswith(UP) or name == ACCEPTANCE:
                trainable[name] = torch.zeros(shape)
            else:
                trainable[name] = merged.tensor(name)
        return DrafterTensors(cast_floats(trainable, torch.float32), frozen={})

    def batch(self, frozen: Tensors, replay: ReplayBuffer, positions: int) -> list[Example]:
        """Draw whole replies, since even a part of one costs its whole prompt."""
        return replay.batch(positions, whole_replies=True, features=False)

    def loss(self, trainable: Tensors, frozen: Tensors, examples: Sequence[Example]) -> Tensor:
        """Return OmniDraft's hybrid loss, plus the acceptance head's.

        The hybrid is the configured divergence where a token is one piece, and the pieces'
        likelihood where it is several. With one vocabulary, only the divergence is left.
        """
        texts = [self._translate(example) for example in examples]
        with mixed_precision(self.device):
            logits, states = self._forward(trainable, texts)
        targets = torch.tensor([piece for text in texts for piece in text.targets])
        pieces_per_token = torch.tensor([n for text in texts for n in text.pieces_per_token])
        is_one_piece = pieces_per_token == 1  # for each token
        is_whole_token = is_one_piece.repeat_interleave(pieces_per_token)  # for each piece

        labels = _labels_of(examples, texts)
        draft_ids = self._piece_of[labels.tokens[is_one_piece]]
        buckets = sharpen(labels.probs[is_one_piece], self.config.sharpness)
        buckets[:, :-1].masked_fill_(draft_ids < 0, 0)
        buckets = functional.normalize(buckets, p=1)
        weights = torch.cat(
            [
                example.loss_weights[-len(text.pieces_per_token) :]
                for example, text in zip(examples, texts, strict=True)
            ]
        )
        logits = logits * self.logit_gain
        divergences = divergence(self.config.loss, logits[is_whole_token], draft_ids, buckets)
        multi_piece = functional.cross_entropy(
            logits[~is_whole_token], targets[~is_whole_token], reduction="sum"
        )
        loss = divergences @ weights[is_one_piece] + MULTI_PIECE_WEIGHT * multi_piece
        if ACCEPTANCE not in trainable:
            return loss

        best = logits.detach().softmax(1).max(1)
        acceptance = functional.binary_cross_entropy_with_logits(
            acceptance_logits(trainable[ACCEPTANCE], states.detach(), best.values),
            (best.indices == targets).float(),
            reduction="sum",
        )
        return loss + acceptance / states.shape[1] ** 0.5

    def weights(self, trainable: Tensors, frozen: Tensors) -> dict[str, Tensor]:
        return cast_floats(trainable, torch.bfloat16)

    def evaluator(self, weights: Tensors | None) -> Evaluator:
        changes = cast_floats(to_device(weights or {}, self.device), torch.float32)

        def evaluate(example: Example, depth: int) -> Ranks:
            ranks = self._next_ranks(changes, example)
            return chain_ranks([MISS] * (example.size - len(ranks)) + ranks, depth)

        return evaluate

    def export(self, weights: Tensors, folder: Path, topic_adapter: int | None) -> None:
        """Write the small model with the changes merged in, for transformers, vLLM and SGLang.

        The folder has the model's own files, tensor names and types. Quantised matrices are
        written in float32.
        """
        if topic_adapter:
            raise UserError("a draft.model has no topic adapters")
        base = self._small
        merged = FineTunedWeights(base, weights)
        tensors = {}
        for name, (_, stored_name) in base.files.items():
            tensor = merged.tensor(name).to(base.tensor(name).dtype)
            if base.spec.is_transposed(name):
                tensor = tensor.T
            tensors[stored_name] = tensor.contiguous()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        base.save_config_and_tokenizer(folder)

    def _shapes(self) -> Shapes:
        return change_shapes(self._small.spec, self.config.lora_rank)

    @torch.no_grad()
    def _next_ranks(self, changes: Tensors, example: Example) -> list[int]:
        """Rank each position's token by the worst rank of its pieces.

        With one vocabulary, a rank of 0 is exactly what the verifier accepts. Across two, serving
        also gains where other pieces spell the same text.
        """
        trace = example.trace
        text = self._translate(example)
        with self.on_device(), mixed_precision(self.device):
            logits, _ = self._forward(changes, [text])
        pieces, probs = candidate_pieces(logits.float().cpu())

        ranks = []
        start = 0
        first_position = len(trace.tokens) - len(text.pieces_per_token)
        for position, count in enumerate(text.pieces_per_token, first_position):
            noise = SamplingNoise(trace.temperature, trace.seed, position)
            worst = 0
            for row in range(start, start + count):
                drafted = top_pieces(pieces[row], probs[row], self._vocab_mapper, noise)
                piece = text.targets[row]
                worst = max(worst, list(drafted).index(piece) if drafted.get(piece) else MISS)
            ranks.append(worst)
            start += count
        return ranks

    def _translate(self, example: Example) -> TranslatedExample:
        """Convert an example into pieces. It loses its start if the context is too short."""
        context = self._small.spec.context
        counts = [len(self._vocab_mapper.pieces(token)) for token in example.next_tokens.tolist()]
        fitting = sum(total <= context for total in accumulate(reversed(counts)))
        counts = counts[-fitting:]
        length = min(context, sum(counts) + (self.prompt_window or context))
        pieces = self._vocab_mapper.translate(example.tokens.tolist())[-length - 1 :]
        return TranslatedExample(pieces[:-1], pieces[-sum(counts) :], counts)

    def _forward(
        self, changes: Tensors, texts: Sequence[TranslatedExample]
    ) -> tuple[Tensor, Tensor]:
        """Run the serving network. Return the logits and last hidden state before each target."""
        spec = self._small.spec
        base = {name: self._base_tensor(name) for name in self._small.files if name not in changes}
        lora = {
            base[name]: LoraFactors(changes[name + UP], changes[name + DOWN])
            for name in layer_shapes(spec)
            if name + UP in changes
        }
        weights = FineTunedWeights(self._small, {**base, **changes})
        model = CausalLM(weights, AutogradBackend(lora, self.device))
        kv_cache = model.new_cache(0, max(len(text.inputs) for text in texts))

        # A prompt's gradients would take as long as the reply's, for a small part of the signal.
        prompts = [range(len(text.inputs) - len(text.targets)) for text in texts]
        replies = [range(len(prompts[i]), len(text.inputs)) for i, text in enumerate(texts)]
        if any(prompts):
            with torch.no_grad():
                model.forward(_batch_of(texts, prompts, logits=False), kv_cache)
            torch.clear_autocast_cache()  # its copies of the weights would pass on no gradients
        logits, features = model.forward(_batch_of(texts, replies, logits=True), kv_cache)
        return logits, spec.last_hidden_state(features)

    def _load_base_tensor(self, name: str) -> Tensor:
        """Load a frozen tensor in the type that it is multiplied in, so that no step copies it."""
        tensor = self._small.tensor(name).to(self.device)
        is_multiplied = tensor.ndim == 2 and has_bfloat16(self.device)
        return tensor.bfloat16() if is_multiplied else tensor.float()


def _batch_of(
    texts: Sequence[TranslatedExample], stretches: Sequence[range], *, logits: bool
) -> ForwardBatch:
    """Lay out one stretch of each text's inputs."""
    tokens: list[int] = []
    segments = []
    for number, (text, own) in enumerate(zip(texts, stretches, strict=True)):
        if own:
            tokens += text.inputs[own.start : own.stop]
            segments.append(Segment(range(own.stop), own.start, len(own), own.stop, state=number))
    return ForwardBatch(tokens, segments, range(len(tokens)) if logits else ())


def _labels_of(examples: Sequence[Example], texts: Sequence[TranslatedExample]) -> Labels:
    """Join the labels of the positions that translation has kept."""
    tokens, probs = [], []
    for example, text in zip(examples, texts, strict=True):
        assert example.labels is not None
        dropped = example.size - len(text.pieces_per_token)
        tokens.append(example.labels.tokens[dropped:])
        probs.append(example.labels.probs[dropped:])
    return Labels(torch.cat(tokens), torch.cat(probs))
