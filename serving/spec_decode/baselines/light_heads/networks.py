"""Trained heads that keep no KV cache. One definition of each serves and trains.

A head starts from the target's last hidden states, up to the one that gave the newest token. Step 0
takes that token and predicts the next. Each later step takes the draft token before its own.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pkgutil import resolve_name

import torch
from torch import Tensor
from torch.nn import functional

from conf.registry import LIGHT_HEADS
from serving.models.draft.eagle3 import token_ids
from serving.models.draft.shapes import Shapes, count_rows
from serving.models.spec import ModelSpec
from serving.ops.base import LinearMaker, RMSNorm

DEPTH = 4  # the draft tokens in one branch


class LightHead(ABC):
    """A subclass gives its linear layers' shapes, and one step.

    The *carry* is whatever one step passes to the next, with a row for each branch.
    """

    window = 1  # how many of the target's hidden states it starts from

    def __init__(
        self, tensors: Mapping[str, Tensor], spec: ModelSpec, make_linear: LinearMaker
    ) -> None:
        self._tensors = tensors
        self._spec = spec
        names = self.layers(spec.hidden_size)
        self._layer = {name: make_linear(tensors[f"{name}.weight"]) for name in names}
        norm = RMSNorm(tensors["norm.weight"].float(), spec.eps)
        self.logits = make_linear(tensors["lm_head.weight"], norm=norm)
        self.token_ids = token_ids(tensors)  # the target's token for each logit

    @classmethod
    def shapes(cls, spec: ModelSpec, vocab_size: int) -> Shapes:
        """Return the shape of every tensor in a version, given the head's own vocabulary size."""
        hidden_size = spec.hidden_size
        modules = cls.layers(hidden_size) | {
            "lm_head": (vocab_size, hidden_size),
            "input": (hidden_size,),
            "norm": (hidden_size,),
        }
        return {f"{name}.weight": shape for name, shape in modules.items()} | {"d2t": (vocab_size,)}

    def start(self, states: Tensor) -> Tensor:
        """Make the first carry from the target's hidden states, given as [row, window, hidden]."""
        return _normalise(states * self._tensors["input.weight"]).flatten(1)

    def step(self, carry: Tensor, embeddings: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """Take in one token for each row. Return the next carry, and the input to `logits`."""
        return self._step(carry, _normalise(embeddings), depth)

    @staticmethod
    @abstractmethod
    def layers(hidden_size: int) -> Shapes:
        """Return each linear layer's (outputs, inputs), by its name in `self._layer`."""

    @abstractmethod
    def _step(self, carry: Tensor, embedding: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """Do `step`, given normalised embeddings."""

    def _residual_block(self, name: str, x: Tensor) -> Tensor:
        return x + functional.silu(self._layer[name](x))


class MedusaHead(LightHead):
    """Applies one residual block for each depth to the target's state, with no token (Medusa)."""

    @staticmethod
    def layers(hidden_size: int) -> Shapes:
        return {f"block.{depth}": (hidden_size, hidden_size) for depth in range(DEPTH)}

    def _step(self, carry: Tensor, embedding: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        return carry, self._residual_block(f"block.{depth}", carry)


class HydraHead(LightHead):
    """Gives each of Medusa's blocks every token on its branch too (Hydra)."""

    @staticmethod
    def layers(hidden_size: int) -> Shapes:
        inputs = {f"in.{depth}": (hidden_size, (depth + 2) * hidden_size) for depth in range(DEPTH)}
        return inputs | MedusaHead.layers(hidden_size)

    def _step(self, carry: Tensor, embedding: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        carry = torch.cat([carry, embedding], 1)
        return carry, self._residual_block(f"block.{depth}", self._layer[f"in.{depth}"](carry))


class MlpSpeculatorHead(LightHead):
    """Mixes the last state with the last token, by weights for each depth (the MLP speculator)."""

    STATE_WEIGHT = 0.5 ** (0.5 / DEPTH)  # so that half of the last state's variance is the target's
    TOKEN_WEIGHT = (1 - STATE_WEIGHT**2) ** 0.5

    @staticmethod
    def layers(hidden_size: int) -> Shapes:
        return {
            f"{part}.{depth}": (hidden_size, hidden_size)
            for part in ("state", "token")
            for depth in range(DEPTH)
        }

    def _step(self, carry: Tensor, embedding: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        mixed = self.STATE_WEIGHT * self._layer[f"state.{depth}"](carry)
        mixed = mixed + self.TOKEN_WEIGHT * self._layer[f"token.{depth}"](embedding)
        state = functional.gelu(functional.layer_norm(mixed, mixed.shape[1:]))
        return state, state


class ReDrafterHead(LightHead):
    """Runs an RNN over the tokens, and an MLP over its state and the target's (ReDrafter)."""

    @staticmethod
    def layers(hidden_size: int) -> Shapes:
        return {
            "cell": (hidden_size, 2 * hidden_size),
            "in": (hidden_size, 2 * hidden_size),
            "block": (hidden_size, hidden_size),
        }

    def _step(self, carry: Tensor, embedding: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        target_state, rnn_state = carry.tensor_split([self._spec.hidden_size], 1)
        if depth == 0:
            rnn_state = embedding
        else:
            rnn_state = functional.silu(self._layer["cell"](torch.cat([rnn_state, embedding], 1)))
        carry = torch.cat([target_state, rnn_state], 1)
        return carry, self._residual_block("block", self._layer["in"](carry))


class DFlashHead(LightHead):
    """Drafts every depth in one pass of one transformer layer (DFlash).

    The newest token and the mask tokens after it attend to each other, and to the target's hidden
    states as further keys and values.
    """

    window = 8

    @staticmethod
    def layers(hidden_size: int) -> Shapes:
        squares = dict.fromkeys(("in", "query", "out", "up", "down"), (hidden_size, hidden_size))
        return squares | {"key_value": (2 * hidden_size, hidden_size)}

    @classmethod
    def shapes(cls, spec: ModelSpec, vocab_size: int) -> Shapes:
        position_embedding = {"places": (cls.window + DEPTH, spec.hidden_size)}
        return super().shapes(spec, vocab_size) | position_embedding

    def _step(self, carry: Tensor, embedding: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        if depth == 0:  # from here on, the carry is the states of all depths
            carry = self._draft_block(carry.unflatten(1, (self.window, -1)), embedding).flatten(1)
        return carry, carry.unflatten(1, (DEPTH, -1))[:, depth].contiguous()

    def _draft_block(self, context: Tensor, embedding: Tensor) -> Tensor:
        """Turn the target's states, as [row, window, hidden], into [row, depth, hidden]."""
        block = functional.pad(embedding[:, None], (0, 0, 0, DEPTH - 1))  # a mask token is zeros
        block = block + self._linear("in", context[:, -1:])
        inputs = torch.cat([context, block], 1) + _normalise(self._tensors["places"].float())
        x = inputs[:, self.window :]
        keys, values = self._linear("key_value", _normalise(inputs)).chunk(2, 2)
        queries = self._linear("query", _normalise(x))
        attended = functional.scaled_dot_product_attention(
            self._split_heads(queries), self._split_heads(keys), self._split_heads(values)
        )
        x = x + self._linear("out", attended.transpose(1, 2).flatten(2))
        return x + self._linear("down", functional.silu(self._linear("up", _normalise(x))))

    def _linear(self, name: str, x: Tensor) -> Tensor:
        """Apply a layer, which takes only matrices, to [row, position, hidden]."""
        return self._layer[name](x.flatten(0, 1).contiguous()).unflatten(0, x.shape[:2])

    def _split_heads(self, x: Tensor) -> Tensor:
        heads = math.gcd(x.shape[2], self._spec.heads)
        return x.unflatten(2, (heads, -1)).transpose(1, 2)


def light_head_class(name: str) -> type[LightHead]:
    """Look up a value of `draft.head`, in conf/registry.py or else where release 0.1 listed it."""
    if name in LIGHT_HEADS:
        return resolve_name(LIGHT_HEADS[name])
    return resolve_name("serving.models.light_heads:LIGHT_HEADS")[name]


def expected_shapes(spec: ModelSpec, head: str, tensors: Mapping[str, Tensor]) -> Shapes:
    """Return the shapes that these tensors must have, given the sizes that they chose."""
    return light_head_class(head).shapes(spec, max(count_rows(tensors, "d2t"), 1))


def _normalise(x: Tensor) -> Tensor:
    return torch.rms_norm(x, x.shape[-1:], eps=1e-6)
