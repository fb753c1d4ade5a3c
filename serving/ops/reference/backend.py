"""The torch back end."""

from collections.abc import Sequence
from functools import partial

from serving.ops.base import (
    NO_EXTRAS,
    Backend,
    CacheExtras,
    CacheLayer,
    Elementwise,
    Expert,
    Linear,
    LinearMaker,
    Router,
)
from serving.ops.reference.cache import TorchCache
from serving.ops.reference.layers import TorchElementwise, TorchExperts, TorchLinear


class TorchBackend(Backend):
    name = "torch"

    def linears(self, *, int8: bool = False) -> LinearMaker:
        return partial(TorchLinear, int8=int8)

    def elementwise(self, layer: Elementwise) -> Linear:
        return TorchElementwise(layer)

    def experts(self, router: Router | None, experts: Sequence[Expert]) -> Linear:
        last = experts[0].second
        assert isinstance(last, TorchLinear)
        return TorchExperts(router, experts, last.outputs)

    def cache(
        self, layers: Sequence[CacheLayer], pages: int, extras: CacheExtras = NO_EXTRAS
    ) -> TorchCache:
        return TorchCache(layers, pages, extras)
