"""The tensors of a mixture of experts, under the names that Qwen's checkpoints have."""

from dataclasses import dataclass

from conf.errors import UserError
from serving.distributed.sharding import TensorSpec
from serving.layers.factory import LayerFactory
from serving.layers.mlp import gated_mlp_tensors
from serving.models.views import View
from serving.ops.base import Activation, Expert, Linear, RMSNorm, Router


@dataclass(frozen=True)
class ExpertsSpec:
    """Tensor parallelism splits every expert's neurons, and each rank has the whole router."""

    count: int
    top_k: int
    intermediate_size: int  # of one expert
    normalise: bool = True  # as `Router.normalise`

    def __post_init__(self) -> None:
        if not 0 < self.top_k <= self.count:
            raise UserError(f"a token cannot have {self.top_k} of {self.count} experts")

    def tensors(self, block: str, hidden: int) -> dict[str, TensorSpec]:
        tensors = {f"{block}.gate.weight": TensorSpec((self.count, hidden))}
        for expert in range(self.count):
            tensors |= gated_mlp_tensors(
                f"{block}.experts.{expert}", hidden, self.intermediate_size
            )
        return tensors

    def views(self, block: str, hidden: int) -> dict[str, View]:
        """Find each expert's matrices in a checkpoint that stacks them."""
        size, experts = self.intermediate_size, f"{block}.experts"
        gate_up = f"{experts}.gate_up_proj", (self.count, 2 * size, hidden)
        down = f"{experts}.down_proj", (self.count, hidden, size)
        views = {}
        for index in range(self.count):
            views[f"{experts}.{index}.gate_proj.weight"] = View(*gate_up, stop=size, index=index)
            views[f"{experts}.{index}.up_proj.weight"] = View(*gate_up, start=size, index=index)
            views[f"{experts}.{index}.down_proj.weight"] = View(*down, index=index)
        return views

    def build(
        self,
        factory: LayerFactory,
        block: str,
        norm: RMSNorm,
        activation: Activation = Activation.SILU,
        router: Router | None = None,
    ) -> Linear:
        """Build this rank's part of the mixture, whose results have yet to be summed."""
        if router is None:
            logits = factory.unrounded_linear(f"{block}.gate", norm=norm)
            router = Router(logits, self.top_k, self.normalise)
        names = (f"{block}.experts.{index}" for index in range(self.count))
        experts = [Expert(*factory.gated_mlp(name, norm, activation)) for name in names]
        return factory.backend.experts(router, experts)
