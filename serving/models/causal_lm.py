"""A decoder-only language model of any family, over a flat batch, on one rank or several."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from serving.core.batch import ForwardBatch
from serving.distributed.executor import TensorParallelExecutor
from serving.layers.embedding import Embedding, LMHead
from serving.layers.factory import LayerFactory
from serving.models.footprint import check_fits
from serving.models.loader.checkpoint import Checkpoint
from serving.models.loader.sharded_weights import ShardedWeights
from serving.models.lora_factory import LoraFactory
from serving.models.spec import Weights
from serving.ops.base import (
    NO_EXTRAS,
    Activation,
    AttentionMetadata,
    Backend,
    CacheExtras,
    Elementwise,
    KeyValueCache,
)
from serving.ops.memory import release_freed_memory


class CausalLM:
    """The network of a target or of a draft model, for serving and for training.

    For tensor parallelism, make it with `executor.build`, so that each rank holds a shard.
    `forward`, `embed`, `new_cache` and `move` then run on every rank. The other members act on
    one rank's shard, so use them only within `executor.call`.
    """

    keeps_own_cache = False  # if it does, it needs each batch's `owners`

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
        whole = weights if isinstance(weights, Checkpoint) else None
        # A copy that drafts shares the target's cache, which records each one's pass apart.
        self._kind_of_pass = int(bool(whole and whole.is_draft_copy))
        if whole:
            check_fits(whole, int8, backend.device, group.size)
        if group.size > 1:
            assert whole
            weights = ShardedWeights(whole, group.rank, group.size)
        shard = weights.spec
        factory = LayerFactory(weights, backend, group, int8)
        self.loras: dict[str, int] = {}  # each adapter's number in a batch, by its fingerprint
        self._lora_choices = None
        if whole and whole.loras:
            factory = LoraFactory(whole, weights, backend, group, int8)
            self.loras = {lora.fingerprint: index for index, lora in enumerate(whole.loras, 1)}
            self._lora_choices = factory.choices

        # First, while little else is in memory: packing it takes the largest temporary copies.
        final_norm = shard.build_final_norm(factory)
        output = factory.linear(shard.output_module, norm=final_norm, use_bias=False)
        self.lm_head: Callable[[Tensor], Tensor] = LMHead(output, self.spec.vocab_size, group)
        if cap := shard.logit_cap:
            soft_cap = Elementwise(shard.vocab_size, None, 1 / cap, Activation.TANH, scale=cap)
            uncapped, apply_cap = self.lm_head, backend.elementwise(soft_cap)
            self.lm_head = lambda states: apply_cap(uncapped(states))
        self.layers = [shard.build_layer(factory, index) for index in range(shard.num_layers)]
        embedding = factory.embedding(shard.embedding_module, output if shard.tied else None)
        self._embedding = Embedding(embedding, self.spec.hidden_size, group)
        self._position_embedding = shard.build_position_embedding(factory)
        self._per_layer = shard.build_per_layer_inputs(factory)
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

    def new_cache(self, pages: int, context: int, extras: CacheExtras = NO_EXTRAS) -> KeyValueCache:
        """Allocate a KV cache, for sequences of up to `context` tokens."""
        return self.executor.build(self._new_cache, pages, context, extras)

    def move(self, cache: KeyValueCache, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy (from, to) slots of a KV cache."""
        self.executor.call(cache.move, pairs)

    def input_states(self, batch: ForwardBatch) -> Tensor:
        """Return the first layer's input, and tell the layers each token's LoRA adapter."""
        if self._lora_choices:
            choices = self.backend.upload(batch.loras or [0] * len(batch.tokens))
            self._lora_choices.column = choices.float()[:, None]
        states = self._embed_tokens(batch.tokens)
        if self.spec.embedding_scale != 1:
            states = states * self.spec.embedding_scale
        if self._position_embedding is None:
            return states
        return states + self._position_embedding[self.backend.upload(batch.positions())]

    def _forward(self, batch: ForwardBatch, cache: KeyValueCache) -> tuple[Tensor, Tensor]:
        metadata = cache.build_metadata(batch.segments)
        x = self.input_states(batch)
        if self._per_layer:
            x = torch.cat([x, self._per_layer.lookup(self.backend.upload(batch.tokens))], 1)
        if self._lora_choices:  # as a part of the input, so that a recorded pass sees it change
            x = torch.cat([x, self._lora_choices.column], 1)
        features = cache.run(partial(self._run_layers, cache), x, metadata, self._kind_of_pass)
        rows = self.backend.upload(batch.logits_indices)
        return self.lm_head(self.spec.last_hidden_state(features).index_select(0, rows)), features

    def _run_layers(self, cache: KeyValueCache, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        aux_layers, per_layer = self.spec.aux_layers, self._per_layer
        if self._lora_choices:
            x, self._lora_choices.column = x[:, :-1].contiguous(), x[:, -1:].contiguous()
        if per_layer:
            hidden = self.spec.hidden_size
            x, looked_up = x[:, :hidden].contiguous(), x[:, hidden:].contiguous()
            layer_inputs = per_layer.projection(x, looked_up)
        aux_states = {}
        for index, layer in enumerate(self.layers):
            if index in aux_layers:
                aux_states[index] = x
            x = layer(x, cache, metadata)
            if per_layer:
                x = per_layer.mix(index, x, layer_inputs)
        return torch.cat([*(aux_states[index] for index in aux_layers), x], 1)

    def _new_cache(self, pages: int, context: int, extras: CacheExtras) -> KeyValueCache:
        float16 = self.kv_cache_type == "float16"
        layers = self.spec.cache_layers(self.layers, context, self.backend.device, float16)
        return self.backend.cache(layers, pages, extras)

    def _embed_tokens(self, tokens: Sequence[int]) -> Tensor:
        return self._embedding(self.backend.upload(tokens))

    def _embed_device_tokens(self, count: int) -> Tensor:
        group = self.executor.group
        tokens = self._device_tokens if group.rank == 0 else self.backend.upload([0] * count)
        return self._embedding(group.broadcast(tokens))
