"""A decoder's layers and KV cache, built by any `LayerFactory`."""

from collections.abc import Callable, Sequence

from torch import Tensor

from serving.core.batch import ForwardBatch
from serving.distributed.executor import TensorParallelExecutor
from serving.distributed.group import RankGroup
from serving.layers.factory import LayerFactory, TensorSource
from serving.models.spec import ModelSpec
from serving.ops.base import (
    AttentionMetadata,
    Backend,
    CacheExtras,
    Elementwise,
    Linear,
    Lookup,
    RMSNorm,
)

GRAPH_ROWS = 64


class PlainFactory(LayerFactory):
    """Builds whole layers, for one rank. With a `group`, the weights' MLPs are its rank's shard."""

    def __init__(
        self,
        weights: TensorSource,
        backend: Backend,
        int8: bool = False,
        group: RankGroup | None = None,
    ) -> None:
        super().__init__(weights, backend, group or TensorParallelExecutor(backend).group, int8)

    def row_parallel_linear(self, name: str) -> Linear:
        return self.linear(name)  # attention is whole on each rank


class Decoder:
    """Turns tokens into last hidden states. Unlike `CausalLM`, it gives no features or logits."""

    def __init__(
        self,
        spec: ModelSpec,
        factory: LayerFactory,
        embedding: Lookup,
        pages: int,
        context: int,
        *,
        final_norm: bool = False,
    ) -> None:
        self._backend = backend = factory.backend
        self._last_token = spec.vocab_size - 1
        self._embedding = embedding
        self._layers = [spec.build_layer(factory, index) for index in range(spec.num_layers)]
        self._final_norm: Callable[[Tensor], Tensor] | None = None
        if final_norm:
            self._final_norm = norm = spec.build_final_norm(factory)
            if isinstance(norm, RMSNorm):  # as a kernel, it joins the recorded pass
                self._final_norm = backend.elementwise(Elementwise(spec.hidden_size, norm))
        layers = spec.cache_layers(self._layers, context, backend.device, float16=True)
        self.cache = backend.cache(layers, pages, CacheExtras(graph_rows=GRAPH_ROWS))

    def __call__(self, batch: ForwardBatch, record: bool = True) -> Tensor:
        """Return the states of `batch.logits_indices`, which must be in order.

        Without `record`, the layers run from Python, and not from a recording or a CUDA graph.
        """
        upload = self._backend.upload
        # The target's vocabulary may be padded to a larger size.
        x = self._embedding(upload([min(token, self._last_token) for token in batch.tokens]))
        metadata = self.cache.build_metadata(batch.segments)
        layers = self._run_layers
        states = self.cache.run(layers, x, metadata) if record else layers(x, metadata)
        if len(batch.logits_indices) < len(batch.tokens):
            return states.index_select(0, upload(batch.logits_indices))
        return states

    def move(self, pairs: Sequence[tuple[int, int]]) -> None:
        self.cache.move(pairs)

    def _run_layers(self, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        for layer in self._layers:
            x = layer(x, self.cache, metadata)
        return self._final_norm(x) if self._final_norm else x
