"""Trains a head that keeps no KV cache, with the EAGLE-3 head's loss, vocabulary and evaluator."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from conf.errors import UserError
from serving.spec_decode.baselines.light_heads.networks import DEPTH, light_head_class
from training.data.example import Example
from training.data.replay_buffer import ReplayBuffer
from training.recipes.autograd_backend import AutogradLinear
from training.recipes.base import DrafterTensors, Tensors, cast_floats
from training.recipes.eagle3 import (
    AUX_SCALE,
    LOGIT_GAIN,
    OUTPUT_TENSORS,
    Eagle3Recipe,
    random_weight,
)
from training.recipes.eagle3_unroll import shift_positions


class LightHeadRecipe(Eagle3Recipe):
    """For Medusa, Hydra and the other heads that read only the target's last hidden states."""

    def init_tensors(self, start: Tensors | None, replay: ReplayBuffer) -> DrafterTensors:
        spec = self.target_head.spec
        generator = torch.Generator().manual_seed(0)
        shapes = light_head_class(self.drafter_spec.head).shapes(spec, 1)
        trainable = {
            name: random_weight(shape, generator)
            for name, shape in shapes.items()
            if name not in OUTPUT_TENSORS
        }
        gain = self.target_head.norm.weight
        mean_gain = gain.square().mean().sqrt().item()
        trainable["input.weight"] = gain
        trainable["norm.weight"] = torch.full_like(gain, LOGIT_GAIN * mean_gain)
        if start:
            trainable = {name: start[name] for name in trainable}
        frozen = {AUX_SCALE: torch.ones(spec.feature_size)}  # only for the checkpoint's format
        return DrafterTensors(cast_floats(trainable, torch.float32), frozen)

    def weights(self, trainable: Tensors, frozen: Tensors) -> dict[str, Tensor]:
        output = {name: frozen[name] for name in OUTPUT_TENSORS}
        return cast_floats({**trainable, **output}, torch.bfloat16)

    def export(self, weights: Tensors, folder: Path, topic_adapter: int | None) -> None:
        raise UserError(
            f"only an EAGLE-3 head can be exported, not draft.head={self.drafter_spec.head}"
        )

    def unroll(
        self, tensors: Tensors, examples: Sequence[Example], depths: int
    ) -> Iterator[Tensor]:
        target_head = self.target_head_on_device
        head = light_head_class(self.drafter_spec.head)(tensors, target_head.spec, AutogradLinear)
        windows = []  # for each position, the last hidden states up to it
        for example in examples:
            positions = torch.arange(example.first, example.first + example.size)
            indices = (positions[:, None] + torch.arange(1 - head.window, 1)).clamp_min(0)
            windows.append(target_head.spec.last_hidden_state(example.features)[indices].float())
        tokens = torch.cat([example.tokens[example.first + 1 : -1] for example in examples])
        embeddings = target_head.embedding[tokens].float()
        carry = head.start(torch.cat(windows))
        for depth in range(min(depths, DEPTH)):
            shifted = shift_positions(examples, depth).indices
            carry, states = head.step(carry, embeddings[shifted], depth)
            yield head.logits(states)
