"""The interface of a back end: fused linear layers, and paged attention over a KV cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from typing_extensions import TypeVar

from conf.schema import KvCacheType
from serving.core.batch import Segment
from serving.ops.quant.matrix import Matrix


@dataclass(frozen=True)
class RMSNorm:
    """RMS normalisation. Back ends fuse it into the linear layer or attention that follows."""

    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return torch.rms_norm(x, x.shape[-1:], self.weight, self.eps)


@dataclass(frozen=True)
class AttentionLayer:
    """What the attention kernels need to know of one layer."""

    heads: int
    kv_heads: int
    head_dim: int
    rotary: Tensor  # [positions, cos | sin]
    window: int = 0  # 0: no sliding window
    q_norm: RMSNorm | None = None
    k_norm: RMSNorm | None = None
    float16_cache: bool = False  # on a CPU; a GPU's cache always has the back end's 16-bit type


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor: ...


class LinearMaker(Protocol):
    def __call__(
        self,
        *weights: Matrix,
        bias: Tensor | None = None,
        norm: RMSNorm | None = None,
        gated: bool = False,
    ) -> Linear:
        """Build the layer `residual + norm(x) @ cat(weights).T + bias`.

        A gated layer takes the gate and up weights and gives `silu(gate) * up`. The weights may be
        quantised, each in its own way.
        """


Lookup = Callable[[Tensor], Tensor]  # token ids -> their float32 embeddings


class AttentionMetadata:
    """Where each token of a pass is stored and what it attends to, in one back end's layout."""

    __slots__ = ()


Metadata = TypeVar("Metadata", bound=AttentionMetadata, default=Any)


class KeyValueCache(Protocol[Metadata]):
    """Paged keys and values for a stack of attention layers."""

    def build_metadata(self, segments: Sequence[Segment]) -> Metadata:
        """Work out, once for all layers, what each token of a pass attends to."""

    def run(
        self,
        layers: Callable[[Tensor, Metadata], Tensor],
        x: Tensor,
        metadata: Metadata,
        kind: int = 0,
    ) -> Tensor:
        """Return `layers(x, metadata)`. Calls with the same `kind` must pass the same function.

        A back end may record the call and replay it. The result is then valid only until the
        next call.
        """
        return layers(x, metadata)

    def attend(self, layer: int, qkv: Tensor, metadata: Metadata) -> Tensor:
        """Rotate and store the pass's keys and values, then attend. May overwrite `qkv`."""

    def store(self, layer: int, qkv: Tensor, metadata: Metadata) -> None:
        """Rotate and store keys and values, for tokens whose attention output is not needed."""

    def move(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy (from, to) slots in every layer. No pair may read what an earlier one wrote."""


class Backend(Protocol):
    """Runs layers on one device. Activations are float32, and every operation is batch-invariant:
    a token's result is the same bits in any batch."""

    name: str
    device: torch.device = torch.device("cpu")
    dtype: torch.dtype = torch.float32  # of the KV cache
    kv_cache: KvCacheType = "auto"  # `engine.kv_cache`, which models pass on to their caches

    def upload(self, numbers: Sequence[int]) -> Tensor:
        """Copy integers to the device as int64, without waiting for it."""
        return torch.from_numpy(np.array(numbers, np.int64))

    def load_weight(self, tensor: Tensor) -> Tensor:
        """Copy a weight to the device, so that it no longer depends on its mapped file."""
        return tensor.to(self.device, copy=True)

    def synchronise(self) -> None:
        """Wait for all the work that is queued on the device."""
        return

    def linears(self, *, int8: bool = False) -> LinearMaker:
        """Return a builder for one model's linear layers, which may quantise them to int8.

        Weights that come quantised are left as they are.
        """

    def embedding(self, weight: Matrix) -> Lookup:
        """Load an embedding table."""
        table = self.load_weight(weight if isinstance(weight, Tensor) else weight.float())
        return lambda tokens: table.index_select(0, tokens).float()

    def tied_embedding(self, output: Linear) -> Lookup | None:
        """Return a lookup that reads the output layer's own weights, if it holds them exactly."""
        return None

    def cache(self, layers: Sequence[AttentionLayer], pages: int) -> KeyValueCache:
        """Allocate a KV cache of this many pages for each layer."""
