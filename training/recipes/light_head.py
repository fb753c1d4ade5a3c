"""Trains a head that keeps no cache, with the EAGLE-3 head's loss, vocabulary and replay."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from conf.errors import UserError
from serving.spec_decode.baselines.light_heads.networks import DEPTH, light_head_class
from training.data.replay_buffer import Example, ReplayBuffer
from training.recipes.autograd_backend import PlainLinear
from training.recipes.base import Tensors, as_stored, in_float32
from training.recipes.eagle3 import LOGIT_GAIN, OUTPUT, SCALE, Eagle3Recipe
from training.recipes.eagle3_unroll import ahead


class LightHeadRecipe(Eagle3Recipe):
    def init_tensors(self, start: Tensors | None, replay: ReplayBuffer) -> tuple[Tensors, Tensors]:
        spec, generator = self.target_head.spec, torch.Generator().manual_seed(0)
        gain, shapes = (
            self.target_head.norm.weight,
            light_head_class(self.drafter_spec.head).shapes(spec, 1),
        )
        fresh = {
            name: torch.randn(shape, generator=generator) * 0.5 * shape[-1] ** -0.5
            for name, shape in shapes.items()
            if name not in OUTPUT
        }
        fresh["input.weight"] = gain
        fresh["norm.weight"] = torch.full_like(
            gain, LOGIT_GAIN * gain.square().mean().sqrt().item()
        )
        trained = in_float32({name: (start or fresh)[name] for name in fresh})
        return trained, {SCALE: torch.ones(spec.feature_size)}

    def weights(self, trained: Tensors, fixed: Tensors) -> dict[str, Tensor]:
        return as_stored({**trained, **{name: fixed[name] for name in OUTPUT}})

    def export(self, weights: Tensors, folder: Path, adapter: int | None) -> None:
        raise UserError(
            f"only an EAGLE-3 head can be exported, not draft.head={self.drafter_spec.head}"
        )

    def unroll(
        self, tensors: Tensors, examples: Sequence[Example], depths: int
    ) -> Iterator[Tensor]:
        target_head = self.target_head_on_device
        head = light_head_class(self.drafter_spec.head)(tensors, target_head.spec, PlainLinear)
        windows = []
        for example in examples:
            ends = torch.arange(example.first, example.first + example.size)
            rows = (ends[:, None] + torch.arange(1 - head.window, 1)).clamp_min(0)
            windows.append(target_head.spec.last_hidden_state(example.features)[rows].float())
        tokens = torch.cat([example.tokens[example.first + 1 : -1] for example in examples])
        carry, embeddings = head.start(torch.cat(windows)), target_head.embedding[tokens].float()
        for depth in range(min(depths, DEPTH)):
            carry, states = head.step(carry, embeddings[ahead(examples, depth)[0]], depth)
            yield head.logits(states)
