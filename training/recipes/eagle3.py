"""Trains the EAGLE-3 head by distillation, unrolled over several draft depths."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from conf.schema import TrainConfig
from serving.core.noise import SamplingNoise
from serving.models.draft.drafter import DrafterSpec
from serving.models.draft.eagle3 import (
    EMBEDDING,
    Eagle3Head,
    has_input_norm,
    head_shapes,
    token_ids,
)
from serving.models.draft.eagle3_config import CONFIG
from serving.models.draft.mtp import MtpHead
from serving.models.draft.topic_router import ADAPTERS, TopicRouter
from training.data.example import Example
from training.data.replay_buffer import ReplayBuffer
from training.evaluation import MISS, Evaluator, Ranks, no_drafter
from training.recipes.autograd_backend import AutogradLinear, mixed_precision
from training.recipes.base import (
    DrafterTensors,
    Recipe,
    Tensors,
    cast_floats,
    to_device,
    zero_loss,
)
from training.recipes.eagle3_folder import write_head
from training.recipes.eagle3_unroll import shift_positions, unroll
from training.recipes.losses import divergence, sharpen
from training.recipes.topic_adapters import ROUTER_PREFIX, TOPIC_ADAPTER_PREFIX, TopicAdapters

DEPTH_DECAY = 0.8  # of the loss's weight, from one draft depth to the next
MLP_RATIO = 0.25  # of the target's intermediate size; on so little data, more learns no more
LOGIT_GAIN = 0.2  # the target's own final norm would start the head far too confident
BORROWED_SIMILARITY = 0.9  # an output layer that is less like the target's is the head's own
OUTPUT_TENSORS = ("lm_head.weight", "d2t")  # never trained

# Frozen tensors that checkpoints hold, and versions do not.
AUX_SCALE = "tap_scale"  # brings auxiliary hidden states to unit size; `weights` folds it into fc
OWN_OUTPUT = "own_output"  # present if the output layer is not the target's


class Eagle3Recipe(Recipe):
    """The head's output layer is a subset of the target's, so its vocabulary follows the traffic.

    A head that came with an output layer of its own keeps that one.
    """

    def __init__(self, drafter_spec: DrafterSpec, config: TrainConfig, device: str = "cpu") -> None:
        super().__init__(drafter_spec, config, device)
        self._topic_adapters = TopicAdapters(config.adapters, config.route)

    def init_tensors(self, start: Tensors | None, replay: ReplayBuffer) -> DrafterTensors:
        scale = self._measure_aux_scale(replay)
        if start and has_input_norm(start):
            scale = torch.ones_like(scale)
        trainable = self._random_tensors()
        frozen = {AUX_SCALE: scale}
        if not start:
            return DrafterTensors(trainable, frozen)

        start = cast_floats({**start, "fc.weight": start["fc.weight"] / scale}, torch.float32)
        keeps_topic_adapters = len(start.get(ADAPTERS, ())) == self.config.adapters
        for name, tensor in start.items():
            if name.startswith((TOPIC_ADAPTER_PREFIX, ROUTER_PREFIX)) and not keeps_topic_adapters:
                continue
            if name.startswith(ROUTER_PREFIX) or name in (CONFIG, EMBEDDING):
                frozen[name] = tensor
            elif name not in OUTPUT_TENSORS:
                trainable[name] = tensor
        frozen |= {name: start[name] for name in OUTPUT_TENSORS}
        if self._has_own_output(start):
            frozen[OWN_OUTPUT] = torch.ones(1)
        return DrafterTensors(trainable, frozen)

    def refresh_frozen(self, frozen: Tensors, replay: ReplayBuffer) -> Tensors:
        """Find the topics and choose the draft vocabulary anew."""
        frozen = {**frozen, **self._topic_adapters.find_topics(frozen, replay)}
        keeps_output = OWN_OUTPUT in frozen or (self.config.freeze_shapes and "d2t" in frozen)
        if not keeps_output:
            vocabulary = replay.vocabulary(self.config.vocabulary)
            frozen["lm_head.weight"] = self.target_head.output[vocabulary].float()
            frozen["d2t"] = vocabulary - torch.arange(len(vocabulary))
        return frozen

    def batch(self, frozen: Tensors, replay: ReplayBuffer, positions: int) -> list[Example]:
        return self._topic_adapters.route(frozen, replay.batch(positions))

    def loss(self, trainable: Tensors, frozen: Tensors, examples: Sequence[Example]) -> Tensor:
        """Return the distillation loss. A private trace trains only its topic adapter."""
        shared = [example for example in examples if example.trace.shared]
        private = [example for example in examples if not example.trace.shared]
        if not private:
            return self._distillation_loss(trainable, frozen, shared)
        base_detached = {
            name: tensor if name.startswith(TOPIC_ADAPTER_PREFIX) else tensor.detach()
            for name, tensor in trainable.items()
        }
        loss = self._distillation_loss(base_detached, frozen, private)
        if shared:
            return loss + self._distillation_loss(trainable, frozen, shared)
        return loss + zero_loss(trainable)  # every worker must give every weight a gradient

    def weights(self, trainable: Tensors, frozen: Tensors) -> dict[str, Tensor]:
        tensors = {**trainable, **frozen}
        tensors["fc.weight"] = tensors["fc.weight"] * tensors.pop(AUX_SCALE)
        tensors.pop(OWN_OUTPUT, None)
        return cast_floats(tensors, torch.bfloat16)

    def tune(
        self, candidate: dict[str, Tensor], replay: ReplayBuffer, throttle: Callable[[], None]
    ) -> Iterable[Example]:
        """Choose each topic's topic adapter, if the head has any."""
        if not self.config.adapters:
            return replay.held_out_examples()
        tensors = cast_floats(to_device(candidate, self.device), torch.float32)

        def evaluate(example: Example, depth: int) -> Ranks:
            throttle()
            return self._ranks(tensors, example, depth)

        return self._topic_adapters.select(candidate, replay, evaluate)

    def evaluator(self, weights: Tensors | None) -> Evaluator:
        if weights is None:
            return no_drafter
        tensors = cast_floats(to_device(weights, self.device), torch.float32)
        router = TopicRouter(weights) if ADAPTERS in weights else None

        def evaluate(example: Example, depth: int) -> Ranks:
            trace = example.trace
            routed = router.adapter(trace.tenant, trace.prompt) if router else 0
            return self._ranks(tensors, replace(example, topic_adapter=routed), depth)

        return evaluate

    def export(self, weights: Tensors, folder: Path, topic_adapter: int | None) -> None:
        write_head(weights, self.drafter_spec.target, folder, topic_adapter)

    def unroll(
        self, tensors: Tensors, examples: Sequence[Example], depths: int
    ) -> Iterator[Tensor]:
        """Yield the head's logits at each draft depth, for every position of the examples."""
        target_head = self.target_head_on_device
        head = self.build_head(tensors)
        return unroll(tensors, target_head, examples, depths, tensors.get(AUX_SCALE), head)

    def build_head(self, tensors: Tensors) -> Eagle3Head | MtpHead:
        return Eagle3Head(tensors, self.target_head.spec, AutogradLinear)

    def _distillation_loss(
        self, trainable: Tensors, frozen: Tensors, examples: Sequence[Example]
    ) -> Tensor:
        """Return the divergence from the target, as a weighted mean over the draft depths."""
        labels = [example.labels for example in examples if example.labels]
        vocabulary = token_ids(frozen)
        target_to_draft = torch.full((self.target_head.spec.vocab_size,), -1)
        target_to_draft[vocabulary] = torch.arange(len(vocabulary))
        draft_ids = target_to_draft[torch.cat([each.tokens for each in labels])]
        buckets = sharpen(torch.cat([each.probs for each in labels]), self.config.sharpness)
        weights = torch.cat([example.loss_weights for example in examples])

        losses = []
        with mixed_precision(self.device):
            logits_by_depth = self.unroll({**trainable, **frozen}, examples, self.config.unroll)
            for depth, logits in enumerate(logits_by_depth):
                shifted, valid = shift_positions(examples, depth)
                loss = divergence(self.config.loss, logits, draft_ids[shifted], buckets[shifted])
                losses.append((loss * weights[shifted])[valid].sum())
        decay = DEPTH_DECAY ** torch.arange(len(losses))
        return (torch.stack(losses) * decay).sum() / decay.sum()

    @torch.no_grad()
    def _ranks(self, tensors: Tensors, example: Example, depths: int) -> Ranks:
        """Rank the true token at each depth of a chain from each position.

        This is exact, since the verifier accepts a draft token if it equals the traced one.
        """
        vocabulary = token_ids(tensors)
        noise = _sampling_noise(example, vocabulary).to(self.device)
        ranks = no_drafter(example, depths)
        example = example.to(self.device)
        with self.on_device():
            is_true = vocabulary == example.next_tokens[:, None]
            for depth, logits in enumerate(self.unroll(tensors, [example], depths)):
                shifted, valid = shift_positions([example], depth)
                scores = logits + noise[shifted]
                true_score = scores.where(is_true[shifted], -torch.inf).amax(1, keepdim=True)
                better = (scores >= true_score).sum(1) - 1
                valid &= true_score[:, 0].isfinite()
                ranks[:, depth] = better.clamp_max(MISS).where(valid, MISS).cpu().numpy()
        return ranks

    def _measure_aux_scale(self, replay: ReplayBuffer) -> Tensor:
        """Return 1 / RMS of each auxiliary channel. Their sizes differ by factors of 100."""
        sample = replay.sample(4 * self.config.batch_tokens)
        if not sample:
            raise RuntimeError("the engine could give the features of no trace")
        features = torch.cat([example.features[example.first :] for example in sample])
        states = self.target_head.spec.aux_hidden_states(features).float()
        return (states.square().mean(0) + 1e-8).rsqrt()

    def _random_tensors(self) -> dict[str, Tensor]:
        """Initialise the trainable tensors. A new topic adapter changes nothing."""
        spec = self.target_head.spec
        generator = torch.Generator().manual_seed(0)
        neurons = spec.intermediate_size
        if spec.experts:
            neurons = max(spec.experts.top_k * spec.experts.intermediate_size, neurons)
        shapes = head_shapes(spec, 1, int(neurons * MLP_RATIO), self.config.adapters)
        tensors = {
            name: random_weight(shape, generator) if len(shape) == 2 else torch.ones(shape)
            for name, shape in shapes.items()
            if name not in OUTPUT_TENSORS and not name.startswith(ROUTER_PREFIX)
        }
        tensors["norm.weight"] = self.target_head.norm.weight * LOGIT_GAIN
        if self.config.adapters:
            tensors[f"{TOPIC_ADAPTER_PREFIX}down_proj.weight"].zero_()
        return tensors

    def _has_own_output(self, weights: Tensors) -> bool:
        targets = self.target_head.output[token_ids(weights)].float()
        similarity = torch.cosine_similarity(weights["lm_head.weight"], targets).mean()
        return bool(similarity < BORROWED_SIMILARITY)


def random_weight(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Draw a weight whose outputs are half the size of its inputs."""
    return torch.randn(shape, generator=generator) * 0.5 * shape[-1] ** -0.5


def _sampling_noise(example: Example, vocabulary: Tensor) -> Tensor:
    """Return what the sampler added to these tokens' logits, at each position of a whole reply."""
    trace = example.trace
    if not trace.temperature:
        return torch.zeros(example.size, 1)
    tokens = vocabulary.cpu().numpy()
    zeros = np.zeros(len(tokens))
    positions = range(len(trace.tokens) - example.size, len(trace.tokens))
    noise = [
        SamplingNoise(trace.temperature, trace.seed, position).perturb(zeros, tokens)
        for position in positions
    ]
    return torch.from_numpy(np.stack(noise))
