"""EasySpec: a small model's attention layers run side by side, on ranks that would else be idle."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from serving.distributed.executor import TensorParallelExecutor
from serving.models.draft.draft_model import decoder
from serving.models.draft.layer_groups import Groups
from serving.models.loader.checkpoint import Weights
from serving.ops.base import Segment


class LayerParallelModel:
    """Every rank holds the whole model, with a cache of its own, so `ranks` must build it.

    In a group of layers, each attention reads the group's input, and so only one rank need run it.
    What such a pass leaves in the caches is both approximate and scattered. A pass with groups of
    one is exact, and fills every rank's cache.
    """

    def __init__(
        self, weights: Weights, executor: TensorParallelExecutor, pages: int, context: int
    ) -> None:
        self._executor, self._model = executor, decoder(weights, executor.backend, int8=True)
        self._cache = self._model.new_cache(pages, context)

    def forward(
        self,
        tokens: Sequence[int],
        segments: Sequence[Segment],
        logits_indices: Sequence[int],
        groups: Groups,
    ) -> tuple[Tensor, Tensor]:
        """The logits and the last state of the `wanted` rows."""
        states = self._executor.call(self._states, tokens, segments, groups)
        states = states.index_select(0, self._executor.backend.upload(logits_indices))
        return self._model.logits(states), states

    def probe(self, tokens: Sequence[int], segments: Sequence[Segment], groups: Groups) -> Tensor:
        """Every row's logits, from a pass that is not worth recording."""
        return self._model.logits(
            self._executor.call(self._states, tokens, segments, groups, False)
        )

    def _states(
        self, tokens: Sequence[int], segments: Sequence[Segment], groups: Groups, usual: bool = True
    ) -> Tensor:
        x, metadata = self._model.inputs(tokens, segments), self._cache.build_metadata(segments)
        layers = partial(self._run_layers, groups)
        return self._cache.run(layers, x, metadata, hash(groups)) if usual else layers(x, metadata)

    def _run_layers(self, groups: Groups, x: Tensor, metadata: Any) -> Tensor:
        model = self._model
        for layers in groups:
            if len(layers) == 1:
                x = model.mlp(layers[0], model.attention(layers[0], self._cache, x, metadata, x))
            else:
                for i, attended in zip(
                    layers, self._side_by_side(layers, x, metadata), strict=False
                ):
                    x = model.mlp(i, x + attended)
        return x

    def _side_by_side(self, layers: range, x: Tensor, metadata: Any) -> Tensor:
        """[layer, ...]. The ranks take the layers in turn, and the result is the same for any
        number of them."""
        group = self._executor.group
        own = x.new_zeros((-(-len(layers) // group.size), *x.shape))
        for turn, i in enumerate(layers[group.rank :: group.size]):
            own[turn] = self._model.attention(i, self._cache, x, metadata, None)
        return group.gather(own).transpose(0, 1).flatten(0, 1)
