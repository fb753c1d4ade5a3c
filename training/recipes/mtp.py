"""Tunes the target's own MTP head, as an EAGLE-3 head is trained."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from conf.errors import UserError
from conf.schema import TrainConfig
from serving.models.draft.draft_model import FineTunedWeights
from serving.models.draft.mtp import MtpHead, layer_shapes, untrained_tensors
from training.data.replay_buffer import ReplayBuffer
from training.evaluation import Evaluator
from training.recipes.autograd_backend import AutogradBackend
from training.recipes.base import DrafterTensors, Tensors, cast_floats
from training.recipes.eagle3 import Eagle3Recipe


class MtpRecipe(Eagle3Recipe):
    @staticmethod
    def adapt(config: TrainConfig) -> TrainConfig:
        """Scale the settings, which suit a head that starts from nothing."""
        return replace(
            config,
            epochs=config.epochs / 3,
            learning_rate=config.learning_rate / 5,
            vocabulary=8 * config.vocabulary,
        )

    def init_tensors(self, start: Tensors | None, replay: ReplayBuffer) -> DrafterTensors:
        start = start or untrained_tensors(self.drafter_spec.target)
        layer = {name: start[name].clone() for name in layer_shapes(self.target_head.spec)}
        return DrafterTensors(cast_floats(layer, torch.float32), frozen={})

    def weights(self, trainable: Tensors, frozen: Tensors) -> dict[str, Tensor]:
        return cast_floats({**trainable, **frozen}, torch.bfloat16)

    def evaluator(self, weights: Tensors | None) -> Evaluator:
        return super().evaluator(weights or untrained_tensors(self.drafter_spec.target))

    def export(self, weights: Tensors, folder: Path, topic_adapter: int | None) -> None:
        """Write the tensors that take the place of the checkpoint's own `mtp.*`."""
        if topic_adapter:
            raise UserError("an MTP head has no topic adapters")
        spec = self.target_head.spec
        layer = {name: weights[name] for name in layer_shapes(spec)}
        save_file(spec.stored_mtp_tensors(layer), folder / "mtp.safetensors", {"format": "pt"})

    def build_head(self, tensors: Tensors) -> MtpHead:
        return MtpHead(tensors, self._frozen_target, AutogradBackend({}, self.device))

    @cached_property
    def _frozen_target(self) -> FineTunedWeights:
        """The target, with what the head reads of it held on the device."""
        target, spec = self.drafter_spec.target, self.target_head.spec
        names = [
            *(spec.mtp_tensors().keys() - layer_shapes(spec)),
            f"{spec.final_norm_module}.weight",
        ]
        return FineTunedWeights(
            target, {name: target.tensor(name).to(self.device).float() for name in names}
        )
