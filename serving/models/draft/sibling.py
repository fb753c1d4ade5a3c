"""A sibling: a small pretrained model with the target's vocabulary, served at 4 bits."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from serving.core.batch import ForwardBatch
from serving.models.causal_lm import CausalLM
from serving.models.draft.draft_model import ACCEPTANCE
from serving.models.draft.draft_model import expected_shapes as draft_model_shapes
from serving.models.draft.shapes import Shapes
from serving.models.spec import ModelSpec, Weights
from serving.ops.base import AttentionMetadata, Backend
from serving.ops.quant.matrix import Matrix
from serving.ops.quant.rounding import round_to_int4

# Multiplies the logits. The likeliest token is accepted more often than its probability says.
LOGIT_GAIN = 1.5


def expected_shapes(spec: ModelSpec, head: str, tensors: Mapping[str, Tensor]) -> Shapes:
    """Return the shapes of a version's tensors: a draft model's, with no acceptance head."""
    shapes = draft_model_shapes(spec, head, tensors)
    del shapes[ACCEPTANCE]
    return shapes


class ServedWeights:
    """Rounds a sibling's matrices to 4 bits as they are read, unless they come quantised."""

    def __init__(self, base: Weights, vocab_size: int) -> None:
        """`vocab_size` is the target's, which may be padded differently."""
        self._base = base
        self._vocab_size = vocab_size

    @cached_property
    def spec(self) -> ModelSpec:
        return replace(self._base.spec, tied=False)

    def __contains__(self, name: str) -> bool:
        return name in self._base

    def tensor(self, name: str) -> Tensor:
        return self._base.tensor(name)

    def matrix(self, name: str) -> Matrix:
        if name == f"{self.spec.output_module}.weight":
            output = self._base.tensor(f"{self._base.spec.output_module}.weight")
            output = output[: self._vocab_size].to(torch.float32, copy=True)
            # The softmax ignores what all rows have in common, so no bits are spent on it.
            return round_to_int4(output.sub_(output.mean(0)).mul_(LOGIT_GAIN))
        matrix = self._base.matrix(name)
        if name == f"{self.spec.embedding_module}.weight" or not isinstance(matrix, Tensor):
            return matrix
        return round_to_int4(matrix)


class SiblingModel:
    """The network and its KV cache, on the first rank alone."""

    def __init__(self, weights: ServedWeights, backend: Backend, pages: int, context: int) -> None:
        self._model = CausalLM(weights, backend)
        self.cache = self._model.new_cache(pages, context)

    def forward(self, batch: ForwardBatch) -> Tensor:
        """Return the logits of `batch.logits_indices`, which must be in order."""
        model = self._model
        last_token = model.spec.vocab_size - 1
        if max(batch.tokens) > last_token:
            batch = replace(batch, tokens=[min(token, last_token) for token in batch.tokens])
        metadata = self.cache.build_metadata(batch.segments)
        states = self.cache.run(self._run_layers, model.input_states(batch), metadata)
        if len(batch.logits_indices) < len(batch.tokens):
            states = states.index_select(0, model.backend.upload(batch.logits_indices))
        return model.lm_head(states)

    def _run_layers(self, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        for layer in self._model.layers:
            x = layer(x, self.cache, metadata)
        return x
