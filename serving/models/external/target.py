"""Stands in for the engine's own network, with features that come from elsewhere."""

from collections.abc import Sequence
from typing import Protocol, cast

import torch
from torch import Tensor

from serving.core.batch import ForwardBatch, TextOwner
from serving.distributed.executor import TensorParallelExecutor
from serving.models.causal_lm import CausalLM
from serving.models.loader.checkpoint import Checkpoint
from serving.models.target_head import TargetHead
from serving.ops.base import NO_EXTRAS, Backend, CacheExtras, KeyValueCache


class FeatureSource(Protocol):
    def features(self, owner: TextOwner, start: int, end: int) -> Tensor:
        """Return the features of these of a sequence's tokens. Each call goes on from the last."""


class ExternalLM(CausalLM):
    """Runs plain text alone: it needs an engine with no draft trees and no prefix cache."""

    keeps_own_cache = True

    def __init__(self, checkpoint: Checkpoint, backend: Backend, source: FeatureSource) -> None:
        self.spec = checkpoint.spec
        self.backend = backend
        self.executor = TensorParallelExecutor(backend)
        self.loras = {}
        self._source = source
        self._head = TargetHead(checkpoint).to(backend.device.type)

    def forward(self, batch: ForwardBatch, cache: KeyValueCache) -> tuple[Tensor, Tensor]:
        parts = [
            self._source.features(owner, segment.start, segment.start + segment.count)
            for owner, segment in zip(batch.owners, batch.segments, strict=True)
        ]
        features = torch.cat(parts).to(self.backend.device)
        return self._head.logits(features[list(batch.logits_indices)]), features

    def embed(self, tokens: Sequence[int] | Tensor) -> Tensor:
        return self._head.embedding[torch.as_tensor(tokens)].float()

    def new_cache(self, pages: int, context: int, extras: CacheExtras = NO_EXTRAS) -> KeyValueCache:
        return cast(KeyValueCache, None)  # only draft trees would have the engine touch it
