"""What a model family must tell the rest of the server: its shapes, its tensors and its layers."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor

from serving.distributed.sharding import Dimension, TensorSpec
from serving.layers.decoder import DecoderLayer
from serving.layers.factory import LayerFactory, TensorSource
from serving.layers.norm import LayerNorm
from serving.layers.per_layer_inputs import PerLayerInputs
from serving.layers.rotary import RotaryEmbedding
from serving.models.experts import ExpertsSpec
from serving.models.views import View
from serving.ops.base import CacheLayer, RMSNorm

Renames = tuple[tuple[str, str], ...]  # each a pattern and its replacement

# How a checkpoint with a vision tower names the tensors of its text model.
TEXT_MODEL_RENAMES = (
    (r"^(model\.language_model|language_model\.model)\.", "model."),
    (r"^language_model\.", ""),
)
EXTRAS = re.compile(r"vision|visual|audio|multi_modal_projector|^(model\.)?mtp\.|\.inv_freq$")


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
    can_be_draft_model: ClassVar[bool] = True  # if it also has no experts and no views
    own_head_rope: ClassVar[dict[str, Any] | None] = None  # an EAGLE-3 head's, if not the target's
    renames: ClassVar[Renames] = ()  # for `canonical_name`
    norm_offset: ClassVar[float] = 0.0  # added to the stored weights of its norms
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
    experts: ExpertsSpec | None = field(default=None, kw_only=True)
    embedding_scale: float = field(default=1.0, kw_only=True)
    logit_scale: float = field(default=1.0, kw_only=True)
    logit_cap: float = field(default=0.0, kw_only=True)  # a soft one, by tanh; 0 for none
    has_mtp: bool = field(default=False, kw_only=True)  # the checkpoint holds an MTP head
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

    def layer_views(self, index: int) -> dict[str, View]:
        """Say where to find those of a layer's tensors that files may hold as parts of others."""
        return {}

    def build_norm(self, factory: LayerFactory, name: str) -> RMSNorm:
        return RMSNorm(factory.parameter(name).float() + self.norm_offset, self.eps)

    def build_final_norm(self, factory: LayerFactory) -> RMSNorm | LayerNorm:
        return self.final_norm(factory.parameter(self.final_norm_module))

    def read_final_norm(self, weights: TensorSource) -> RMSNorm | LayerNorm:
        """Make the final norm on the host, for distillation."""
        return self.final_norm(weights.tensor(f"{self.final_norm_module}.weight"))

    def final_norm(self, weight: Tensor) -> RMSNorm:
        """Make the final norm from its stored weight, with the logits' scale folded in."""
        return RMSNorm((weight.float() + self.norm_offset) * self.logit_scale, self.eps)

    def build_per_layer_inputs(self, factory: LayerFactory) -> PerLayerInputs | None:
        return None

    def rotary_of(self, index: int) -> RotaryEmbedding:
        return self.rotary

    def cache_layers(
        self, layers: Sequence[DecoderLayer], context: int, device: torch.device, float16: bool
    ) -> list[CacheLayer]:
        """Describe the built layers to a back end's cache."""
        rotaries = [self.rotary_of(index) for index in range(len(layers))]
        tables = {rotary: rotary(context).to(device) for rotary in set(rotaries)}
        pairs = zip(layers, rotaries, strict=True)
        return [layer.attention.cache_layer(tables[rotary], float16) for layer, rotary in pairs]

    def for_context(self, tokens: int) -> Self:
        """Return the model as it is to be run with `engine.context` at this."""
        return self

    def build_position_embedding(self, factory: LayerFactory) -> Tensor | None:
        """Load the table of learned position embeddings, if the family has one."""
        return None

    def canonical_name(self, stored: str) -> str:
        """Translate a tensor's name in a file into the name that `tensors` lists."""
        for pattern, replacement in (*TEXT_MODEL_RENAMES, *self.renames):
            stored = re.sub(pattern, replacement, stored)
        return stored

    def is_extra(self, name: str) -> bool:
        """Tell whether a tensor that `tensors` does not list is known to change no text."""
        return bool(EXTRAS.search(name))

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
        tensors = self.all_layer_tensors() | (self.mtp_tensors() if self.has_mtp else {})
        shape = (self.vocab_size, self.hidden_size)
        tensors[f"{self.final_norm_module}.weight"] = TensorSpec((self.hidden_size,))
        tensors[f"{self.output_module}.weight"] = TensorSpec(shape, Dimension.VOCABULARY)
        tensors[f"{self.embedding_module}.weight"] = TensorSpec(shape, Dimension.HIDDEN, axis=1)
        return tensors

    def all_layer_tensors(self) -> dict[str, TensorSpec]:
        layers = map(self.layer_tensors, range(self.num_layers))
        return {name: tensor for layer in layers for name, tensor in layer.items()}

    def mtp_tensors(self) -> dict[str, TensorSpec]:
        """List the tensors of the family's MTP head, named as those of one more layer."""
        return {}

    def stored_mtp_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Give some of `mtp_tensors` the names and the layout that a checkpoint has them in."""
        return tensors

    def views(self) -> dict[str, View]:
        layers = map(self.layer_views, range(self.num_layers + self.has_mtp))
        return {name: view for layer in layers for name, view in layer.items()}

    def active_weights(self) -> int:
        """Count the weights that a pass over one token reads."""
        share = self.experts.top_k / self.experts.count if self.experts else 1
        sizes = (
            math.prod(tensor.shape) * (share if ".experts." in name else 1)
            for name, tensor in self.all_layer_tensors().items()
        )
        return round(sum(sizes)) + self.vocab_size * self.hidden_size

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.tensors().items()}

    def kv_shape(self, index: int) -> tuple[int, int]:
        """Return the number of key-value heads that a layer caches, and their size."""
        return self.kv_heads, self.head_dim

    def kv_size(self, ranks: int = 1, *, windowed: bool | None = None) -> int:
        """Count the keys' and values' elements for one token, on the rank that has the most.

        With `windowed`, count only the layers that have a sliding window, or only the others.
        """
        layers = (i for i, window in enumerate(self.windows) if windowed in (None, window > 0))
        return sum(2 * -(-heads // ranks) * size for heads, size in map(self.kv_shape, layers))

    @property
    def state_size(self) -> int:
        """The floats in one sequence's recurrent states."""
        return 0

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
