"""EasySpec: a draft model's attention layers run in parallel, on ranks that would else be idle."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from serving.core.batch import ForwardBatch, Segment
from serving.distributed.executor import TensorParallelExecutor
from serving.distributed.sharding import split
from serving.layers.embedding import LMHead
from serving.layers.factory import LayerFactory
from serving.layers.mlp import Residual
from serving.models.causal_lm import CausalLM
from serving.models.draft.parallel.layer_groups import Groups
from serving.models.draft.parallel.split_mlps import MlpShard, can_split, own_neurons
from serving.models.families.llama import LlamaSpec
from serving.models.loader.checkpoint import select_rows
from serving.models.spec import Weights
from serving.ops.base import AttentionMetadata, Elementwise


class LayerParallelModel:
    """Runs a draft model with some consecutive layers grouped. Make it with `executor.build`.

    Every rank holds the whole model and a KV cache of its own. In a group of layers, each
    attention reads the group's input, so only one rank need run it. The keys and values of such a
    pass are approximate, and scattered over the ranks. A pass with groups of one is exact, and
    fills every rank's cache.
    """

    def __init__(
        self,
        weights: Weights,
        executor: TensorParallelExecutor,
        pages: int,
        context: int,
        split_mlps: bool = True,
    ) -> None:
        """With `split_mlps`, ranks that share memory also divide the MLPs and the output layer."""
        self._executor = executor
        backend, group, spec = executor.backend, executor.group, weights.spec
        self._model = CausalLM(weights, backend)
        self._cache = self._model.new_cache(pages, context)
        self._hidden_size = spec.hidden_size
        self._add = backend.elementwise(Elementwise(spec.hidden_size))
        self._mlps = [layer.mlp for layer in self._model.layers]
        self._shared_head: LMHead | None = None
        if split_mlps and can_split(weights, group):
            assert isinstance(spec, LlamaSpec)
            factory = LayerFactory(MlpShard(weights, own_neurons(spec, group)), backend, group)
            self._mlps = [Residual(spec.build_mlp(factory, i)) for i in range(spec.num_layers)]
            own = split(spec.vocab_size, group.size)[group.rank]
            output = weights.matrix(f"{spec.output_module}.weight")
            rows = select_rows(output, torch.arange(own.start, own.stop))
            shard = backend.linears()(rows, norm=spec.build_norm(factory, spec.final_norm_module))
            self._shared_head = LMHead(shard, spec.vocab_size, group)

    def forward(self, batch: ForwardBatch, groups: Groups) -> tuple[Tensor, Tensor]:
        """Return the logits and the last hidden states of `batch.logits_indices`."""
        return self._executor.call(self._forward, batch, groups)

    def probe(self, tokens: Sequence[int], segments: Sequence[Segment], groups: Groups) -> Tensor:
        """Return every row's logits, without capturing a graph for this grouping."""
        batch = ForwardBatch(tokens, segments, range(len(tokens)))
        return self._executor.call(self._forward, batch, groups, False)[0]

    def _forward(
        self, batch: ForwardBatch, groups: Groups, capture: bool = True
    ) -> tuple[Tensor, Tensor]:
        x = self._model.input_states(batch)
        metadata = self._cache.build_metadata(batch.segments)
        layers = partial(self._run_layers, groups)
        x = self._cache.run(layers, x, metadata, hash(groups)) if capture else layers(x, metadata)
        states = x.index_select(0, self._executor.backend.upload(batch.logits_indices))
        if self._shared_head:
            return self._shared_head(states), states
        is_driver = self._executor.group.rank == 0  # the others' results are not used
        return self._model.lm_head(states) if is_driver else states, states

    def _run_layers(self, groups: Groups, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        for indices in groups:
            if len(indices) == 1:
                attention = self._model.layers[indices[0]].attention
                x = self._mlps[indices[0]](attention(x, self._cache, metadata, residual=x))
                continue
            attended = self._attend_in_parallel(indices, x, metadata)
            for index, own in zip(indices, attended, strict=True):
                x = self._mlps[index](self._add(own, x))
        return x

    def _attend_in_parallel(
        self, indices: range, x: Tensor, metadata: AttentionMetadata
    ) -> list[Tensor]:
        """Return each layer's attention output for `x`. The ranks take the layers in turn."""
        group, size = self._executor.group, self._hidden_size
        attended = []
        for start in range(0, len(indices), group.size):
            turn = indices[start : start + group.size]
            own = x  # from a rank that has no layer in this turn; it is not read
            if group.rank < len(turn):
                attention = self._model.layers[turn[group.rank]].attention
                own = attention(x, self._cache, metadata, residual=None)
            joined = group.all_gather_columns(own, [size] * group.size)
            attended += [
                joined[:, i * size : (i + 1) * size].contiguous() for i in range(len(turn))
            ]
        return attended
