"""Trains the EAGLE-3 head."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from conf.schema import TrainConfig
from serving.core.noise import gumbels, noise_key
from serving.models.draft.drafter import DrafterSpec
from serving.models.draft.eagle3 import head_shapes, token_ids
from serving.models.draft.topic_router import ADAPTERS, TopicRouter
from training.data.replay_buffer import Example, ReplayBuffer
from training.recipes.autograd_backend import mixed_precision
from training.recipes.base import (
    AcceptanceEvaluator,
    Recipe,
    Tensors,
    as_stored,
    in_float32,
    to_device,
)
from training.recipes.eagle3_folder import write_head
from training.recipes.eagle3_unroll import ahead, unroll
from training.recipes.losses import divergence, sharpen
from training.recipes.topic_adapters import TopicAdapters

DEPTH_DECAY = 0.8
MLP_SHARE = 0.25  # of the target's width; with so little data, a wider one learns no more
LOGIT_GAIN = 0.2  # the target's own final norm would start the head far too sure of itself
OUTPUT = ("lm_head.weight", "d2t")  # never trained
# Fixed tensors that no version holds.
SCALE = "tap_scale"  # the optimiser sees taps of unit size, and fc takes this in on the way out
OWN_OUTPUT = "own_output"


class Eagle3Recipe(Recipe):
    """The output layer is the target's own rows, so the vocabulary can follow the traffic. A head
    that came with an output layer of its own keeps that one."""

    def __init__(self, drafter_spec: DrafterSpec, config: TrainConfig, device: str = "cpu") -> None:
        super().__init__(drafter_spec, config, device)
        self._adapters = TopicAdapters(config.adapters, config.route)

    def init_tensors(self, start: Tensors | None, replay: ReplayBuffer) -> tuple[Tensors, Tensors]:
        sample = replay.sample(4 * self.config.batch_tokens)
        if not sample:
            raise RuntimeError("no trace still has its features; raise store.feature_mb")
        taps = torch.cat(
            [self.target_head.spec.aux_hidden_states(e.features[e.first :]) for e in sample]
        )
        scale = (taps.float().square().mean(0) + 1e-8).rsqrt()  # they differ by factors of 100
        fixed, trained = {SCALE: scale}, self._fresh()
        if start:
            start = in_float32({**start, "fc.weight": start["fc.weight"] / scale})
            if len(start.get(ADAPTERS, ())) == self.config.adapters:
                fixed |= {name: t for name, t in start.items() if name.startswith("topics.")}
            else:
                start = {name: t for name, t in start.items() if not name.startswith("adapters.")}
            trained = {name: start.get(name, tensor) for name, tensor in trained.items()}
            borrowed = self.target_head.output[token_ids(start)].float()
            if torch.cosine_similarity(start["lm_head.weight"], borrowed).mean() < 0.9:
                fixed |= {name: start[name] for name in OUTPUT} | {OWN_OUTPUT: torch.ones(1)}
        return trained, fixed

    def refresh_frozen(self, fixed: Tensors, replay: ReplayBuffer) -> Tensors:
        fixed = {**fixed, **self._adapters.topics(fixed, replay)}
        if OWN_OUTPUT in fixed:
            return fixed
        ids = replay.vocabulary(self.config.vocabulary)
        rows = self.target_head.output[ids].float()
        return {**fixed, "lm_head.weight": rows, "d2t": ids - torch.arange(len(ids))}

    def batch(self, fixed: Tensors, replay: ReplayBuffer, positions: int) -> list[Example]:
        return self._adapters.assign(fixed, replay.batch(positions))

    def loss(self, trained: Tensors, fixed: Tensors, examples: Sequence[Example]) -> Tensor:
        """A private trace reaches only the adapter that it is routed to."""
        own = {
            name: t if name.startswith("adapters.") else t.detach() for name, t in trained.items()
        }
        shared, private = (
            [e for e in examples if e.trace.shared == side] for side in (True, False)
        )
        if not private:
            return self._loss(trained, fixed, shared)
        # Every worker must give every weight a gradient.
        nothing = torch.stack([tensor.sum() for tensor in trained.values()]).sum() * 0
        return self._loss(own, fixed, private) + (
            self._loss(trained, fixed, shared) if shared else nothing
        )

    def _loss(self, trained: Tensors, fixed: Tensors, examples: Sequence[Example]) -> Tensor:
        config, scale, vocabulary = self.config, fixed[SCALE], token_ids(fixed)
        labels = [example.labels for example in examples if example.labels]
        ids, probs = (torch.cat(parts) for parts in zip(*labels, strict=True))
        output_of = torch.full((self.target_head.spec.vocab_size,), -1)
        output_of[vocabulary] = torch.arange(len(vocabulary))
        outputs, buckets = output_of[ids], sharpen(probs, config.sharpness)
        scaled = [replace(e, features=e.features[:, : len(scale)] * scale) for e in examples]
        losses = []
        with mixed_precision(self.device):
            depths = self.unroll({**trained, **fixed}, scaled, config.unroll)
            for depth, logits in enumerate(depths):
                later, exists = ahead(examples, depth)
                losses.append(
                    divergence(config.loss, logits, outputs[later], buckets[later])[exists].sum()
                )
        decay = DEPTH_DECAY ** torch.arange(len(losses))
        return (torch.stack(losses) * decay).sum() / decay.sum()

    def weights(self, trained: Tensors, fixed: Tensors) -> dict[str, Tensor]:
        tensors = {**trained, **fixed, "fc.weight": trained["fc.weight"] * fixed[SCALE]}
        return as_stored(
            {name: t for name, t in tensors.items() if name not in (SCALE, OWN_OUTPUT)}
        )

    def tune(
        self, candidate: dict[str, Tensor], replay: ReplayBuffer, pace: Callable[[], None]
    ) -> Iterable[Example]:
        weights = in_float32(to_device(candidate, self.device)) if self.config.adapters else {}

        def accepted(example: Example, depth: int) -> int:
            pace()
            return self._accepted(weights, example, depth)

        return self._adapters.choose(candidate, replay, accepted)

    def evaluator(self, weights: Tensors | None) -> AcceptanceEvaluator:
        if weights is None:
            return lambda example, depth: 0
        exact = in_float32(to_device(weights, self.device))
        router = TopicRouter(weights) if ADAPTERS in weights else None

        def accepted(example: Example, depth: int) -> int:
            trace = example.trace
            adapter = router.adapter(trace.tenant, trace.prompt) if router else 0
            return self._accepted(exact, replace(example, adapter=adapter), depth)

        return accepted

    def export(self, weights: Tensors, folder: Path, adapter: int | None) -> None:
        write_head(weights, self.drafter_spec.target, folder, adapter)

    def unroll(
        self, tensors: Tensors, examples: Sequence[Example], depths: int
    ) -> Iterator[Tensor]:
        return unroll(tensors, self.target_head_on_device, examples, depths)

    def _fresh(self) -> dict[str, Tensor]:
        spec, generator = self.target_head.spec, torch.Generator().manual_seed(0)
        shapes = head_shapes(spec, 1, int(spec.intermediate_size * MLP_SHARE), self.config.adapters)
        tensors = {
            name: torch.randn(shape, generator=generator) * 0.5 * shape[-1] ** -0.5
            if len(shape) == 2
            else torch.ones(shape)
            for name, shape in shapes.items()
            if name not in OUTPUT and not name.startswith("topics.")
        }
        tensors["norm.weight"] = self.target_head.norm.weight * LOGIT_GAIN
        if self.config.adapters:
            tensors["adapters.down_proj.weight"].zero_()
        return tensors

    @torch.no_grad()
    def _accepted(self, weights: Tensors, example: Example, depths: int) -> int:
        """Exact: the verifier accepts a draft if it equals the traced token."""
        trace, ids, example = example.trace, token_ids(weights), example.to(self.device)
        emitted = example.tokens[example.first + 2 :]
        noise = torch.zeros(example.size, 1)
        if trace.temperature:
            positions = range(len(trace.tokens) - example.size, len(trace.tokens))
            on_host = ids.cpu().numpy()
            rows = [gumbels(noise_key(trace.seed, at), on_host) for at in positions]
            noise = torch.from_numpy(np.stack(rows)) * trace.temperature
        noise, total = noise.to(self.device), 0
        with self.on_device():
            alive = torch.ones(example.size, dtype=torch.bool)
            depth_logits = self.unroll(weights, [example], depths)
            for depth, logits in enumerate(depth_logits):
                later, exists = ahead([example], depth)
                alive &= exists & (ids[(logits + noise[later]).argmax(1)] == emitted[later])
                total += int(alive.sum())
        return total
