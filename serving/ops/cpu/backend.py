"""The tuned CPU back end. The C kernels trust their arguments, so Python checks every shape."""

from collections.abc import Sequence

from serving.ops.base import (
    NO_EXTRAS,
    Backend,
    CacheExtras,
    CacheLayer,
    Elementwise,
    Expert,
    Linear,
    LinearMaker,
    Lookup,
    Router,
)
from serving.ops.cpu import _kernels, native
from serving.ops.cpu.cache import CpuCache
from serving.ops.cpu.layers import elementwise_op, experts_op
from serving.ops.cpu.linear import CpuLinear, CpuLinearMaker
from serving.ops.quant.matrix import Matrix, QuantisedMatrix


def instruction_sets() -> list[str]:
    """List the builds of the kernels that this processor can run, the fastest first."""
    return list(native.INSTRUCTION_SETS)


class CpuBackend(Backend):
    def __init__(self, instruction_set: str, threads: int) -> None:
        self.name = instruction_set
        self._kernels = native.INSTRUCTION_SETS[instruction_set].floats
        _kernels.set_threads(threads)

    def linears(self, *, int8: bool = False) -> LinearMaker:
        return CpuLinearMaker(self.name, int8)

    def elementwise(self, layer: Elementwise) -> Linear:
        return elementwise_op(self._kernels.elementwise, layer)

    def experts(self, router: Router | None, experts: Sequence[Expert]) -> Linear:
        return experts_op(router, experts)

    def embedding(self, weight: Matrix) -> Lookup:
        if isinstance(weight, QuantisedMatrix):
            return self.tied_embedding(self.linears()(weight)) or super().embedding(weight)
        return super().embedding(weight)

    def tied_embedding(self, output: Linear) -> Lookup | None:
        return output.look_up if isinstance(output, CpuLinear) and output.lookup_kernel else None

    def cache(
        self, layers: Sequence[CacheLayer], pages: int, extras: CacheExtras = NO_EXTRAS
    ) -> CpuCache:
        return CpuCache(self._kernels, layers, pages, extras)
