"""Rounds a sibling to 5 bits, with the sizes of its activations in mind (AWQ).

Each input channel's weights are scaled up by the root of that channel's size, and the channel is
scaled down to match. The error that rounding leaves on the mean input is taken out by a bias.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from serving.core.batch import ForwardBatch, Segment, pages_for
from serving.distributed.group import RankGroup
from serving.layers.factory import TensorSource
from serving.layers.norm import LayerNorm
from serving.models.draft.sibling.network import Decoder, PlainFactory
from serving.models.spec import Weights
from serving.ops.base import Activation, Backend, Linear, RMSNorm
from serving.ops.quant.matrix import QuantisedMatrix
from serving.ops.quant.rounding import round_to_int5

SAMPLES, SAMPLE_TOKENS = 12, 24  # of the text that the model writes, to be measured on
MIN_SQUARE = 0.05  # of the mean; a channel that looks smaller may only be rare


class InputStats(NamedTuple):
    """Of a linear layer's input after any norm, for each channel."""

    mean: Tensor
    mean_square: Tensor

    @property
    def scale(self) -> Tensor:
        scale = (self.mean_square + MIN_SQUARE * self.mean_square.mean() + 1e-12) ** 0.25
        return scale / scale.mean()


Calibration = dict[str, InputStats]  # by the name of a layer's first projection, in running order


class MeasuringFactory(PlainFactory):
    """Builds layers that keep their inputs."""

    def __init__(self, weights: TensorSource, backend: Backend) -> None:
        super().__init__(weights, backend)
        self.inputs: dict[str, list[Tensor]] = {}

    def linear(
        self,
        *names: str,
        norm: RMSNorm | LayerNorm | None = None,
        gated: bool = False,
        activation: Activation = Activation.SILU,
        use_bias: bool = True,
    ) -> Linear:
        linear = super().linear(
            *names, norm=norm, gated=gated, activation=activation, use_bias=use_bias
        )
        inputs = self.inputs[names[0]] = []

        def measured(x: Tensor, residual: Tensor | None = None) -> Tensor:
            inputs.append(norm(x) if isinstance(norm, RMSNorm) else x.clone())
            return linear(x, residual)

        return measured


def calibrate(weights: Weights, backend: Backend) -> Calibration:
    """Measure every linear layer's input, on a little text that the model samples by itself."""
    spec = weights.spec
    factory = MeasuringFactory(weights, backend)
    pages = pages_for(SAMPLE_TOKENS)
    embedding = factory.embedding(spec.embedding_module, None)
    decoder = Decoder(spec, factory, embedding, SAMPLES * pages, SAMPLE_TOKENS)
    output = factory.linear(spec.output_module, norm=spec.build_final_norm(factory), use_bias=False)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(spec.vocab_size // 8, [SAMPLES], generator=generator)  # common ones
    for position in range(SAMPLE_TOKENS):
        tables = (range(row * pages, (row + 1) * pages) for row in range(SAMPLES))
        segments = [Segment(table, position, 1, position + 1) for table in tables]
        batch = ForwardBatch(tokens.tolist(), segments, range(SAMPLES))
        likeliest = output(decoder(batch, record=False)).cpu().nan_to_num().topk(32)
        choices = likeliest.values.softmax(1).multinomial(1, generator=generator)
        tokens = likeliest.indices.gather(1, choices)[:, 0]
    # A text's first token has huge activations, which say nothing of the others.
    inputs = {name: torch.cat(rows[1:]).cpu() for name, rows in factory.inputs.items()}
    return {name: InputStats(x.mean(0), x.square().mean(0)) for name, x in inputs.items()}


class RoundingFactory(PlainFactory):
    """Builds layers at 5 bits. Matrices that come quantised are left as they are."""

    def __init__(
        self,
        weights: TensorSource,
        backend: Backend,
        calibration: Calibration,
        group: RankGroup | None = None,
    ) -> None:
        super().__init__(weights, backend, group=group)
        self._calibration = calibration
        self._next_name = dict(pairwise(calibration))
        self._divided: set[str] = set()  # layers whose input the one before has scaled down

    def linear(
        self,
        *names: str,
        norm: RMSNorm | LayerNorm | None = None,
        gated: bool = False,
        activation: Activation = Activation.SILU,
        use_bias: bool = True,
    ) -> Linear:
        stored = [self.weights.matrix(f"{name}.weight") for name in names]
        has_bias = use_bias and f"{names[0]}.bias" in self.weights
        is_quantised = any(isinstance(each, QuantisedMatrix) for each in stored)
        if isinstance(norm, LayerNorm) or (gated and has_bias):
            return super().linear(
                *names, norm=norm, gated=gated, activation=activation, use_bias=use_bias
            )
        if is_quantised and names[0] not in self._divided:
            return super().linear(
                *names, norm=norm, gated=gated, activation=activation, use_bias=use_bias
            )

        stats = self._calibration[names[0]]
        scale = stats.scale if norm or names[0] in self._divided else torch.ones_like(stats.mean)
        matrices = [matrix.float() * scale for matrix in stored]
        if norm:
            norm = replace(norm, weight=norm.weight / scale.to(norm.weight.device))
        if gated:  # the up projection's outputs are factors of the next layer's inputs
            following = self._next_name[names[0]]
            matrices[1] /= self._calibration[following].scale[:, None]
            self._divided.add(following)
            return self._make_linear(
                *map(round_to_int5, matrices), norm=norm, gated=True, activation=activation
            )

        rounded, biases = zip(
            *(round_with_bias(m, stats.mean / scale) for m in matrices), strict=True
        )
        bias = torch.cat(biases)
        if has_bias:
            bias += torch.cat([self.weights.tensor(f"{name}.bias") for name in names])
        return self._make_linear(*rounded, bias=bias, norm=norm)


def round_with_bias(
    matrix: Tensor,
    mean_input: Tensor,
    rounding: Callable[[Tensor], QuantisedMatrix] = round_to_int5,
) -> tuple[QuantisedMatrix, Tensor]:
    """Round a matrix, and return the bias that makes the product exact on the mean input."""
    rounded = rounding(matrix)
    return rounded, matrix @ mean_input - rounded.float() @ mean_input
