"""A decoder-only language model of any family, over a flat batch, on one rank or several."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from serving.core.batch import ForwardBatch
from serving.distributed.executor import TensorParallelExecutor
from serving.layers.embedding import Embedding, LMHead
from serving.layers.factory import LayerFactory
from serving.models.loader.checkpoint import Checkpoint
from serving.models.loader.sharded_weights import ShardedWeights
from serving.models.spec import Weights
from serving.ops.base import AttentionMetadata, Backend, KeyValueCache
from serving.ops.memory import release_freed_memory


class CausalLM:
    """The network of a target or of a draft model, for serving and for training.

    For tensor parallelism, make it with `executor.build`, so that each rank holds a shard.
    `forward`, `embed`, `new_cache` and `move` then run on every rank. The other members act on
    one rank's shard, so use them only within `executor.call`.
    """

    def __init__(
        self,
        weights: Weights,
        backend: Backend,
        int8: bool = False,
        executor: TensorParallelExecutor | None = None,
    ) -> None:
        self.spec = weights.spec
        self.backend = backend
        self.executor = executor or TensorParallelExecutor(backend)
        group = self.executor.group
        if group.size > 1:
            assert isinstance(weights, Checkpoint)
            weights = ShardedWeights(weights, group.rank, group.size)
        shard = weights.spec
        factory = LayerFactory(weights, backend, group, int8)

        # First, while little else is in memory: packing it takes the largest temporary copies.
        final_norm = shard.build_final_norm(factory)
        output = factory.linear(shard.output_module, norm=final_norm, use_bias=False)
        self.lm_head = LMHead(output, self.spec.vocab_size, group)
        self.layers = [shard.build_layer(factory, index) for index in range(shard.num_layers)]
        embedding = factory.embedding(shard.embedding_module, output if shard.tied else None)
        self._embedding = Embedding(embedding, self.spec.hidden_size, group)
        self._position_embedding = shard.build_position_embedding(factory)
        automatic = "float16" if factory.read_quantised else "float32"
        self.kv_cache_type = automatic if backend.kv_cache == "auto" else backend.kv_cache
        release_freed_memory()

    def forward(self, batch: ForwardBatch, cache: KeyValueCache) -> tuple[Tensor, Tensor]:
        """Run a forward pass. Return the logits of `batch.logits_indices`, and every row's
        features (see `ModelSpec`)."""
        return self.executor.call(self._forward, batch, cache)

    def embed(self, tokens: Sequence[int] | Tensor) -> Tensor:
        """Look tokens up in the embedding. Tokens that are on the device stay there."""
        if isinstance(tokens, Tensor):
            self._device_tokens = tokens  # as an argument, they would go through the host
            return self.executor.call(self._embed_device_tokens, len(tokens))
        return self.executor.call(self._embed_tokens, tokens)

    def new_cache(self, pages: int, context: int) -> KeyValueCache:
        """Allocate a KV cache, for sequences of up to `context` tokens."""
        return self.executor.build(self._new_cache, pages, context)

    def move(self, cache: KeyValueCache, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy (from, to) slots of a KV cache."""
        self.executor.call(cache.move, pairs)

    def input_states(self, batch: ForwardBatch) -> Tensor:
        """Return the first layer's input."""
        states = self._embed_tokens(batch.tokens)
        if self._position_embedding is None:
            return states
        return states + self._position_embedding[self.backend.upload(batch.positions())]

    def _forward(self, batch: ForwardBatch, cache: KeyValueCache) -> tuple[Tensor, Tensor]:
        metadata = cache.build_metadata(batch.segments)
        features = cache.run(partial(self._run_layers, cache), self.input_states(batch), metadata)
        rows = self.backend.upload(batch.logits_indices)
        return self.lm_head(self.spec.last_hidden_state(features).index_select(0, rows)), features

    def _run_layers(self, cache: KeyValueCache, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        aux_layers = self.spec.aux_layers
        aux_states = {}
        for index, layer in enumerate(self.layers):
            if index in aux_layers:
                aux_states[index] = x
            x = layer(x, cache, metadata)
        return torch.cat([*(aux_states[index] for index in aux_layers), x], 1)

    def _new_cache(self, pages: int, context: int) -> KeyValueCache:
        rotary = self.spec.rotary(context).to(self.backend.device)
        float16 = self.kv_cache_type == "float16"
        layers = [layer.attention.cache_layer(rotary, float16) for layer in self.layers]
        return self.backend.cache(layers, pages)

    def _embed_tokens(self, tokens: Sequence[int]) -> Tensor:
        return self._embedding(self.backend.upload(tokens))

    def _embed_device_tokens(self, count: int) -> Tensor:
        group = self.executor.group
        tokens = self._device_tokens if group.rank == 0 else self.backend.upload([0] * count)
        return self._embedding(group.broadcast(tokens))
