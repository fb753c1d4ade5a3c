"""The head as a trainable module, with its loss."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from serving.models.head import head_shapes
from training.replay import Example
from training.teacher import Teacher
from training.unroll import ahead, unroll

DEPTH_DECAY = 0.8
SHARPNESS = 2  # labels are the teacher's at temperature 1/2, since drafts are judged by their top
MLP_SHARE = 0.25  # of the target's width; with so little data, a wider one learns no more
LOGIT_GAIN = 0.2  # the target's own final norm would start the head far too sure of itself
BORROWED = ("lm_head.weight", "d2t")  # the target's own output rows: never trained


def fresh_head(teacher: Teacher, tap_scale: Tensor) -> dict[str, Tensor]:
    spec, generator = teacher.spec, torch.Generator().manual_seed(0)
    tensors = {
        name: torch.randn(shape, generator=generator) * 0.5 * shape[-1] ** -0.5
        if len(shape) == 2
        else torch.ones(shape)
        for name, shape in head_shapes(spec, 1, int(spec.mlp_width * MLP_SHARE)).items()
    }
    tensors["fc.weight"] *= tap_scale
    tensors["norm.weight"] = teacher.norm.weight * LOGIT_GAIN
    return tensors


def tap_scale(examples: Sequence[Example], width: int) -> Tensor:
    """What brings each channel of the taps to about unit size. They differ by factors of 100."""
    taps = torch.cat([example.features[example.first :, : 3 * width] for example in examples])
    return (taps.float().square().mean(0) + 1e-8).rsqrt()


class Student(nn.Module):
    def __init__(
        self, teacher: Teacher, start: Mapping[str, Tensor], scale: Tensor, depths: int
    ) -> None:
        super().__init__()
        self._teacher, self._scale, self._depths = teacher, scale, depths
        # The optimiser sees taps of unit size; the scale is folded into fc on the way out.
        start = {**start, "fc.weight": start["fc.weight"] / scale}
        self._names = [name for name in start if name not in BORROWED]
        self.weights = nn.ParameterList(start[name].float().clone() for name in self._names)
        self._bfloat16 = torch.cpu._is_avx512_bf16_supported()
        self.set_vocabulary(torch.arange(1))

    def set_vocabulary(self, ids: Tensor) -> None:
        self._borrowed = {
            "lm_head.weight": self._teacher.output[ids].float(),
            "d2t": ids - torch.arange(len(ids)),
        }
        self._output_of = torch.full((self._teacher.spec.vocabulary,), -1)
        self._output_of[ids] = torch.arange(len(ids))

    def export(self, weights: Sequence[Tensor]) -> dict[str, Tensor]:
        tensors = dict(zip(self._names, weights, strict=True)) | self._borrowed
        tensors["fc.weight"] = tensors["fc.weight"] * self._scale
        return {name: t.bfloat16() if t.is_floating_point() else t for name, t in tensors.items()}

    def forward(self, examples: Sequence[Example]) -> Tensor:
        """Cross-entropy against the teacher's top tokens that the head's vocabulary has."""
        labels = [example.labels for example in examples if example.labels]
        ids, chances = (torch.cat(parts) for parts in zip(*labels, strict=True))
        outputs = self._output_of[ids]
        chances = chances**SHARPNESS
        chances = chances / chances.sum(1, keepdim=True) * (outputs >= 0)
        tensors = dict(zip(self._names, self.weights, strict=True)) | self._borrowed
        taps = len(self._scale)
        scaled = [replace(e, features=e.features[:, :taps] * self._scale) for e in examples]
        losses = []
        with torch.autocast("cpu", torch.bfloat16, enabled=self._bfloat16):
            for depth, logits in enumerate(unroll(tensors, self._teacher, scaled, self._depths)):
                later, exists = ahead(examples, depth)
                guessed = logits.log_softmax(1).gather(1, outputs[later].clamp_min(0))
                losses.append(-((guessed * chances[later]).sum(1) * exists).mean())
        decay = DEPTH_DECAY ** torch.arange(self._depths)
        return (torch.stack(losses) * decay).sum() / decay.sum()
