"""The sibling as it is served."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serving.core.batch import ForwardBatch
from serving.distributed.executor import TensorParallelExecutor
from serving.models.draft.draft_model import ACCEPTANCE, FineTunedWeights
from serving.models.draft.draft_model import expected_shapes as draft_model_shapes
from serving.models.draft.parallel.split_mlps import MlpShard, can_split, own_neurons
from serving.models.draft.shapes import Shapes
from serving.models.draft.sibling.network import Decoder
from serving.models.draft.sibling.rounding import (
    Calibration,
    InputStats,
    RoundingFactory,
    calibrate,
    round_with_bias,
)
from serving.models.loader.checkpoint import Checkpoint
from serving.models.spec import ModelSpec, Weights
from serving.ops.base import Backend, Lookup
from serving.ops.quant.rounding import round_to_int4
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
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        calibration: Calibration,
        vocab_size: int,
        rows: Lookup | None = None,
    ) -> None:
        """`rows` looks up its unrounded weights, if those are already loaded as the embedding."""
        spec = checkpoint.spec
        name = f"{spec.output_module}.weight"
        self._backend = backend
        self._rows = rows or backend.embedding(checkpoint.matrix(name))
        matrix = checkpoint.tensor(name)[:vocab_size].to(torch.float32, copy=True)
        # The softmax ignores what all rows have in common, so no bits are spent on it.
        mean_row = matrix.mean(0)
        matrix.sub_(mean_row).mul_(LOGIT_GAIN)
        self._mean_row = mean_row.numpy()
        rounded, bias = round_with_bias(matrix, calibration[spec.output_module].mean, round_to_int4)
        self._rounded = backend.linears()(rounded, bias=bias)

    def __call__(self, states: Tensor) -> NDArray[np.float32]:
        """Return the logits for states that have had the final norm."""
        logits: NDArray[np.float32] = self._rounded(states).cpu().numpy()
        # In numpy, whose calls cost far less than torch's when the processor's caches are cold.
        best = [likeliest(scores, RESCORED_RANGE, RESCORED_TOKENS) for scores in logits]
        tokens = [token for own in best for token in own]
        rows = [row for row, own in enumerate(best) for _ in own]
        weights = self._rows(self._backend.upload(tokens)).cpu().numpy() - self._mean_row
        products = (weights * states.cpu().numpy()[rows]).sum(1)
        logits[rows, tokens] = LOGIT_GAIN * products
        return logits


@dataclass(frozen=True)
class SiblingModel:
    """One version's network and KV cache."""

    decoder: Decoder
    output: OutputLayer  # on the first rank alone
    executor: TensorParallelExecutor

    def forward(self, batch: ForwardBatch) -> NDArray[np.float32]:
        """Return the logits of `batch.logits_indices`, which must be in order."""
        states = self.executor.call(self.decoder, batch)
        return self.output(states) if len(states) else np.empty((0, 0), np.float32)

    def move(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy (from, to) slots of the KV cache."""
        self.executor.call(self.decoder.move, pairs)


class DecoderBuilder:
    """One rank's builder of a sibling's layers. With several ranks, each has a part of the MLPs."""

    def __init__(
        self, checkpoint: Checkpoint, executor: TensorParallelExecutor, calibration: Calibration
    ) -> None:
        self._checkpoint = checkpoint
        self._executor = executor
        self._neurons = own_neurons(checkpoint.spec, executor.group)
        self._calibration = dict(calibration)
        if executor.group.size > 1:
            for name, stats in calibration.items():
                if name.endswith(".mlp.down_proj"):
                    self._calibration[name] = InputStats(*(each[self._neurons] for each in stats))
        name = f"{checkpoint.spec.embedding_module}.weight"
        self.embedding = executor.backend.embedding(checkpoint.matrix(name))

    def build(self, changes: Mapping[str, Tensor], pages: int, context: int) -> Decoder:
        backend, group = self._executor.backend, self._executor.group
        weights: Weights = FineTunedWeights(self._checkpoint, changes)
        if group.size > 1:
            weights = MlpShard(weights, self._neurons)
        factory = RoundingFactory(weights, backend, self._calibration, group)
        return Decoder(weights.spec, factory, self.embedding, pages, context, final_norm=True)


class SiblingBuilder:
    """Builds any version of one sibling. All share its calibration, embedding and output layer."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        vocab_size: int,
        ranks: TensorParallelExecutor | None = None,
    ) -> None:
        """`vocab_size` is the target's, which may be padded differently.

        It runs on the target's `ranks` if those share memory, and otherwise on the first alone.
        """
        if not (ranks and can_split(checkpoint, ranks.group)):
            ranks = TensorParallelExecutor(backend)
        self._ranks = ranks
        calibration = calibrate(checkpoint, backend)
        self._decoders = ranks.build(DecoderBuilder, checkpoint, ranks, calibration)
        rows = self._decoders.embedding if checkpoint.spec.tied else None
        self._output = OutputLayer(checkpoint, backend, calibration, vocab_size, rows)

    def build(self, changes: Mapping[str, Tensor], pages: int, context: int) -> SiblingModel:
        decoder = self._ranks.build(self._decoders.build, changes, pages, context)
        return SiblingModel(decoder, self._output, self._ranks)
