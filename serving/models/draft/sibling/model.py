"""The sibling as it is served."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serving.core.batch import ForwardBatch
from serving.models.draft.draft_model import ACCEPTANCE, FineTunedWeights
from serving.models.draft.draft_model import expected_shapes as draft_model_shapes
from serving.models.draft.shapes import Shapes
from serving.models.draft.sibling.network import Decoder, PlainFactory
from serving.models.draft.sibling.rounding import (
    Calibration,
    RoundingFactory,
    calibrate,
    round_with_bias,
)
from serving.models.loader.checkpoint import Checkpoint
from serving.models.spec import ModelSpec
from serving.ops.base import Backend
from serving.sampling.host import likeliest

# Multiplies the logits. The likeliest token is accepted more often than its probability says.
LOGIT_GAIN = 1.5
RESCORED_TOKENS = 8
RESCORED_RANGE = 5.0  # below the highest logit


def expected_shapes(spec: ModelSpec, head: str, tensors: Mapping[str, Tensor]) -> Shapes:
    """Return the shapes of a version's tensors: a draft model's, with no acceptance head."""
    shapes = draft_model_shapes(spec, head, tensors)
    del shapes[ACCEPTANCE]
    return shapes


class OutputLayer:
    """Scores every token at 4 bits, and then the likeliest again with their unrounded weights."""

    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, calibration: Calibration, vocab_size: int
    ) -> None:
        spec = checkpoint.spec
        name = f"{spec.output_module}.weight"
        self._backend = backend
        self.rows = backend.embedding(checkpoint.matrix(name))
        self._norm = spec.build_final_norm(PlainFactory(checkpoint, backend))
        matrix = checkpoint.tensor(name)[:vocab_size].to(torch.float32, copy=True)
        # The softmax ignores what all rows have in common, so no bits are spent on it.
        mean_row = matrix.mean(0)
        matrix.sub_(mean_row).mul_(LOGIT_GAIN)
        self._mean_row = mean_row.numpy()
        rounded, bias = round_with_bias(matrix, calibration[spec.output_module].mean)
        self._rounded = backend.linears()(rounded, bias=bias)

    def __call__(self, states: Tensor) -> NDArray[np.float32]:
        states = self._norm(states)
        logits: NDArray[np.float32] = self._rounded(states).cpu().numpy()
        # In numpy, whose calls cost far less than torch's when the processor's caches are cold.
        best = [likeliest(scores, RESCORED_RANGE, RESCORED_TOKENS) for scores in logits]
        tokens = [token for own in best for token in own]
        rows = [row for row, own in enumerate(best) for _ in own]
        weights = self.rows(self._backend.upload(tokens)).cpu().numpy() - self._mean_row
        products = (weights * states.cpu().numpy()[rows]).sum(1)
        logits[rows, tokens] = LOGIT_GAIN * products
        return logits


@dataclass(frozen=True)
class SiblingModel:
    """One version's network and KV cache, on the first rank alone."""

    decoder: Decoder
    output: OutputLayer

    def forward(self, batch: ForwardBatch) -> NDArray[np.float32]:
        """Return the logits of `batch.logits_indices`, which must be in order."""
        states = self.decoder(batch)
        return self.output(states) if len(states) else np.empty((0, 0), np.float32)


class SiblingBuilder:
    """Builds any version of one sibling. All share its calibration, embedding and output layer."""

    def __init__(self, checkpoint: Checkpoint, backend: Backend, vocab_size: int) -> None:
        """`vocab_size` is the target's, which may be padded differently."""
        self._checkpoint = checkpoint
        self._backend = backend
        self._calibration = calibrate(checkpoint, backend)
        self._output = OutputLayer(checkpoint, backend, self._calibration, vocab_size)
        self._embedding = self._output.rows
        if not checkpoint.spec.tied:
            name = f"{checkpoint.spec.embedding_module}.weight"
            self._embedding = backend.embedding(checkpoint.matrix(name))

    def build(self, changes: Mapping[str, Tensor], pages: int, context: int) -> SiblingModel:
        weights = FineTunedWeights(self._checkpoint, changes)
        factory = RoundingFactory(weights, self._backend, self._calibration)
        decoder = Decoder(weights.spec, factory, self._embedding, pages, context)
        return SiblingModel(decoder, self._output)
