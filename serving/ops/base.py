"""The interface of a back end: fused linear layers, and paged attention over a KV cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from typing_extensions import TypeVar

from conf.schema import KvCacheType
from serving.core.batch import Segment
from serving.ops.quant.matrix import Matrix

SWIGLU_LIMIT, SWIGLU_SLOPE = 7.0, 1.702


@dataclass(frozen=True)
class RMSNorm:
    """RMS normalisation. Back ends fuse it into the linear layer or attention that follows."""

    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return torch.rms_norm(x, x.shape[-1:], self.weight, self.eps)


class Activation(IntEnum):
    """As `enum Activation` in cpu/csrc/ops.h."""

    IDENTITY = 0
    SILU = 1
    GELU = 2  # the tanh form
    CLAMPED_SWIGLU = 3  # gpt-oss's, only for a gated layer
    SIGMOID = 4
    TANH = 5

    def __call__(self, x: Tensor) -> Tensor:
        match self:
            case Activation.SILU:
                return functional.silu(x)
            case Activation.GELU:
                return functional.gelu(x, approximate="tanh")
            case Activation.SIGMOID:
                return x.sigmoid()
            case Activation.TANH:
                return x.tanh()
        return x

    def gate(self, gate: Tensor, up: Tensor) -> Tensor:
        if self is not Activation.CLAMPED_SWIGLU:
            return self(gate) * up
        gate = gate.clamp_max(SWIGLU_LIMIT)
        return gate * (SWIGLU_SLOPE * gate).sigmoid() * (up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)


@dataclass(frozen=True)
class Elementwise:
    """`scale * (activation(gain * norm(x)) + residual)`, for what no product can fuse."""

    size: int  # of the output
    norm: RMSNorm | None = None  # a shorter one is applied to each group of its size
    gain: float = 1.0
    activation: Activation = Activation.IDENTITY
    multiplies: bool = False  # by the second argument, and does not add it
    scale: float = 1.0
    broadcasts: bool = False  # x has one column

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.norm:
            x = self.norm(x.unflatten(-1, (-1, len(self.norm.weight)))).flatten(-2)
        x = self.activation(x * self.gain)
        if residual is not None:
            x = x * residual if self.multiplies else x + residual
        return x * self.scale


@dataclass(frozen=True)
class AttentionLayer:
    """What the attention kernels need to know of one layer."""

    heads: int
    kv_heads: int
    head_dim: int
    rotary: Tensor  # [positions, cos | sin], which may cover only the start of a head
    window: int = 0  # 0: no sliding window
    q_norm: RMSNorm | None = None
    k_norm: RMSNorm | None = None
    float16_cache: bool = False  # on a CPU; a GPU's cache always has the back end's 16-bit type
    v_norm: RMSNorm | None = None
    scale: float = 0  # of the scores; 0 for the usual
    sinks: Tensor | None = None  # a score for each head, which joins its softmax
    borrows_from: int | None = None  # a layer whose keys and values it reads; its input is queries

    @property
    def inputs(self) -> int:
        kv_heads = self.kv_heads if self.borrows_from is None else 0
        return (self.heads + 2 * kv_heads) * self.head_dim

    @property
    def eps(self) -> float:
        """That of its norms, which all have the same."""
        return self.q_norm.eps if self.q_norm else 0.0


@dataclass(frozen=True)
class RecurrentLayer:
    """A gated delta rule (Gated DeltaNet), with its causal convolution and its gated output norm.

    A token's input is its channels (queries, keys and values), the output's gate, and then each
    head's update gate and time step. A state is the channels of the last few tokens, and then a
    matrix for each head.
    """

    heads: int  # of values
    key_heads: int
    key_dim: int
    value_dim: int
    filters: Tensor  # [tap, channel], the oldest tap first
    rates: Tensor  # for each head: the logarithm of its decay in a time step of 1
    time_bias: Tensor
    norm: RMSNorm

    @property
    def outputs(self) -> int:
        return self.heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.outputs

    @property
    def inputs(self) -> int:
        return self.channels + self.outputs + 2 * self.heads

    @property
    def tail_size(self) -> int:
        return (len(self.filters) - 1) * self.channels

    @property
    def state_size(self) -> int:
        return self.tail_size + self.outputs * self.key_dim


CacheLayer = AttentionLayer | RecurrentLayer


@dataclass(frozen=True)
class CacheExtras:
    """What a cache holds beside pages for every layer."""

    window_pages: int = 0  # for each sliding-window layer; 0 for as many as the others have
    states: int = 1  # slots, each for the states of all the recurrent layers
    draft_rows: int = 0  # the most draft tokens in one pass over recurrent layers
    graph_rows: int = 0  # on a GPU, the first pass captures graphs for all up to this size


NO_EXTRAS = CacheExtras()


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor: ...


class LinearMaker(Protocol):
    def __call__(
        self,
        *weights: Matrix,
        bias: Tensor | None = None,
        norm: RMSNorm | None = None,
        gated: bool = False,
        activation: Activation = Activation.SILU,
    ) -> Linear:
        """Build the layer `residual + norm(x) @ cat(weights).T + bias`.

        A gated layer takes the gate and up weights and gives `activation(gate) * up`. The weights
        may be quantised, each in its own way.
        """


class Expert(NamedTuple):
    first: Linear
    second: Linear


@dataclass(frozen=True)
class Router:
    logits: Linear
    top_k: int
    normalise: bool = True  # the softmax is over the chosen experts, not over all
    scales: Tensor | None = None  # of each expert's weight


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
        """Rotate and store the pass's keys and values, then attend. May overwrite `qkv`.

        A recurrent layer advances each segment's state over its text, but not over its tree.
        """

    def store(self, layer: int, qkv: Tensor, metadata: Metadata) -> None:
        """Rotate and store keys and values, for tokens whose attention output is not needed."""

    def move(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy (from, to) slots in every layer. No pair may read what an earlier one wrote."""

    def map_pages(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Have the sliding-window layers keep each (page, place) among their fewer pages."""
        raise TypeError("this kind of cache cannot")

    def copy_states(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy (from, to) slots of recurrent states, in order."""
        raise TypeError("this kind of cache cannot")

    def advance_states(self, paths: Sequence[tuple[int, Sequence[int]]]) -> None:
        """Advance each (slot, path) over draft tokens, numbered among those of the last pass."""
        raise TypeError("this kind of cache cannot")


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

    def elementwise(self, layer: Elementwise) -> Linear:
        """Build a layer that computes this."""

    def experts(self, router: Router | None, experts: Sequence[Expert]) -> Linear:
        """Build the layer `residual` + the weighted sum of each token's experts.

        Its parts must come from `linears`. Without a router, the input has one more column: each
        token's one expert, counted from 1, or 0 for none.
        """

    def embedding(self, weight: Matrix) -> Lookup:
        """Load an embedding table."""
        table = self.load_weight(weight if isinstance(weight, Tensor) else weight.float())
        return lambda tokens: table.index_select(0, tokens).float()

    def tied_embedding(self, output: Linear) -> Lookup | None:
        """Return a lookup that reads the output layer's own weights, if it holds them exactly."""
        return None

    def cache(
        self, layers: Sequence[CacheLayer], pages: int, extras: CacheExtras = NO_EXTRAS
    ) -> KeyValueCache:
        """Allocate a KV cache of this many pages for each layer."""
