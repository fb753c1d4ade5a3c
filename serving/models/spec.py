"""What a model family must tell the rest of the server: its shapes, its tensors and its layers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, Self

from torch import Tensor

from serving.distributed.sharding import Dimension, TensorSpec
from serving.layers.decoder import DecoderLayer
from serving.layers.factory import LayerFactory, TensorSource
from serving.layers.norm import LayerNorm
from serving.layers.rotary import RotaryEmbedding
from serving.ops.base import RMSNorm


@dataclass(frozen=True)
class ModelSpec(ABC):
    """The dimensions of one model. Each family is a subclass, listed in registry.py.

    A token's *features* are what drafters read of the target: the hidden states that enter its
    auxiliary layers, and then its last hidden state, side by side. Stored features have this
    layout too.
    """

    architecture: ClassVar[str]  # these two as in config.json
    model_type: ClassVar[str]
    can_be_target: ClassVar[bool] = True  # otherwise it can only be a draft model
    embedding_module: ClassVar[str] = "model.embed_tokens"
    final_norm_module: ClassVar[str] = "model.norm"

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # each layer's sliding window, or 0
    context: int
    eps: float
    rotary: RotaryEmbedding
    tied: bool  # the output layer is the embedding
    # For a published head that reads other layers than the usual ones.
    chosen_aux_layers: tuple[int, ...] = field(default=(), kw_only=True)

    @classmethod
    @abstractmethod
    def from_config(cls, config: Any) -> Self:
        """Read a transformers config. Raise UserError for an option that we would get wrong."""

    @abstractmethod
    def layer_tensors(self, index: int) -> dict[str, TensorSpec]:
        """List the tensors that one layer must have. Any projection may also have a bias."""

    @abstractmethod
    def build_layer(self, factory: LayerFactory, index: int) -> DecoderLayer: ...

    def build_final_norm(self, factory: LayerFactory) -> RMSNorm | LayerNorm:
        return factory.rms_norm(self.final_norm_module, self.eps)

    def build_position_embedding(self, factory: LayerFactory) -> Tensor | None:
        """Load the table of learned position embeddings, if the family has one."""
        return None

    def canonical_name(self, stored: str) -> str:
        """Translate a tensor's name in a file into the name that `tensors` lists."""
        return stored

    def is_transposed(self, name: str) -> bool:
        """Tell whether files hold this matrix as [inputs, outputs]."""
        return False

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def output_module(self) -> str:
        return self.embedding_module if self.tied else "lm_head"

    def tensors(self) -> dict[str, TensorSpec]:
        """List every tensor that a checkpoint must have."""
        tensors = self.all_layer_tensors()
        shape = (self.vocab_size, self.hidden_size)
        tensors[f"{self.final_norm_module}.weight"] = TensorSpec((self.hidden_size,))
        tensors[f"{self.output_module}.weight"] = TensorSpec(shape, Dimension.VOCABULARY)
        tensors[f"{self.embedding_module}.weight"] = TensorSpec(shape, Dimension.HIDDEN, axis=1)
        return tensors

    def all_layer_tensors(self) -> dict[str, TensorSpec]:
        layers = map(self.layer_tensors, range(self.num_layers))
        return {name: tensor for layer in layers for name, tensor in layer.items()}

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.tensors().items()}

    def kv_size(self, ranks: int = 1) -> int:
        """Count the keys' and values' elements for one token, on the rank that has the most."""
        kv_heads = -(-self.kv_heads // ranks)
        return 2 * self.num_layers * kv_heads * self.head_dim

    @property
    def aux_layers(self) -> tuple[int, ...]:
        """The layers whose inputs EAGLE-3 reads. They repeat in a model of under 7 layers."""
        usual = min(2, self.num_layers - 1), self.num_layers // 2, max(self.num_layers - 3, 0)
        return self.chosen_aux_layers or usual

    @property
    def features_suffix(self) -> str:
        """Is added to names, to keep features of chosen layers and their heads from the usual."""
        return "-".join(["-aux", *map(str, self.aux_layers)]) if self.chosen_aux_layers else ""

    @property
    def aux_size(self) -> int:
        return len(self.aux_layers) * self.hidden_size

    @property
    def feature_size(self) -> int:
        return self.aux_size + self.hidden_size

    def aux_hidden_states(self, features: Tensor) -> Tensor:
        return features[:, : self.aux_size]

    def last_hidden_state(self, features: Tensor) -> Tensor:
        """Select the last layer's output, which has not been through the final norm."""
        return features[:, -self.hidden_size :]


class Weights(TensorSource, Protocol):
    """The tensors that a model is built from: a checkpoint, a shard of one, or a fine-tune."""

    @property
    def spec(self) -> ModelSpec: ...
