"""EasySpec: a draft model's attention layers run in parallel, on ranks that would else be idle."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from serving.core.batch import ForwardBatch, Segment
from serving.distributed.executor import TensorParallelExecutor
from serving.models.causal_lm import CausalLM
from serving.models.draft.layer_groups import Groups
from serving.models.spec import Weights
from serving.ops.base import AttentionMetadata


class LayerParallelModel:
    """Runs a draft model with some consecutive layers grouped. Make it with `executor.build`.

    Every rank holds the whole model and a KV cache of its own. In a group of layers, each
    attention reads the group's input, so only one rank need run it. The keys and values of such a
    pass are approximate, and scattered over the ranks. A pass with groups of one is exact, and
    fills every rank's cache.
    """

    def __init__(
        self, weights: Weights, executor: TensorParallelExecutor, pages: int, context: int
    ) -> None:
        self._executor = executor
        self._model = CausalLM(weights, executor.backend)
        self._cache = self._model.new_cache(pages, context)

    def forward(self, batch: ForwardBatch, groups: Groups) -> tuple[Tensor, Tensor]:
        """Return the logits and the last hidden states of `batch.logits_indices`."""
        states = self._executor.call(self._last_states, batch, groups)
        states = states.index_select(0, self._executor.backend.upload(batch.logits_indices))
        return self._model.lm_head(states), states

    def probe(self, tokens: Sequence[int], segments: Sequence[Segment], groups: Groups) -> Tensor:
        """Return every row's logits, without capturing a graph for this grouping."""
        batch = ForwardBatch(tokens, segments, range(len(tokens)))
        return self._model.lm_head(self._executor.call(self._last_states, batch, groups, False))

    def _last_states(self, batch: ForwardBatch, groups: Groups, capture: bool = True) -> Tensor:
        x = self._model.input_states(batch)
        metadata = self._cache.build_metadata(batch.segments)
        if not capture:
            return self._run_layers(groups, x, metadata)
        return self._cache.run(partial(self._run_layers, groups), x, metadata, kind=hash(groups))

    def _run_layers(self, groups: Groups, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        layers = self._model.layers
        for indices in groups:
            if len(indices) == 1:
                x = layers[indices[0]](x, self._cache, metadata)
                continue
            attended = self._attend_in_parallel(indices, x, metadata)
            for offset, index in enumerate(indices):
                x = layers[index].mlp(x + attended[offset])
        return x

    def _attend_in_parallel(self, indices: range, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Return each layer's attention output for `x`, as [layer, row, hidden].

        The ranks take the layers in turn, and the result is the same for any number of ranks.
        """
        group = self._executor.group
        turns = -(-len(indices) // group.size)
        own = x.new_zeros((turns, *x.shape))
        for turn, index in enumerate(indices[group.rank :: group.size]):
            own[turn] = self._model.layers[index].attention(x, self._cache, metadata, residual=None)
        return group.all_gather(own).transpose(0, 1).flatten(0, 1)
