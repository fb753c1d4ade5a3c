"""Heads that keep no cache. One definition of each serves and trains.

They start from the target's last states up to the one that gave the newest token. Step 0 takes that
token and predicts the next, and each later step takes the token before its own.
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

DEPTH = 4


def _unit(x: Tensor) -> Tensor:
    return torch.rms_norm(x, x.shape[-1:], eps=1e-6)


class LightHead(ABC):
    window = 1  # of the target's states

    def __init__(self, tensors: Mapping[str, Tensor], spec: ModelSpec, make: LinearMaker) -> None:
        self._tensors, self._spec, self.token_ids = tensors, spec, token_ids(tensors)
        self._layer = {
            name: make(tensors[f"{name}.weight"]) for name in self.layers(spec.hidden_size)
        }
        norm = RMSNorm(tensors["norm.weight"].float(), spec.eps)
        self.logits = make(tensors["lm_head.weight"], norm=norm)

    @classmethod
    def shapes(cls, spec: ModelSpec, vocabulary: int) -> Shapes:
        own = cls.layers(spec.hidden_size) | {"lm_head": (vocabulary, spec.hidden_size)}
        own |= dict.fromkeys(("input", "norm"), (spec.hidden_size,))
        return {f"{name}.weight": shape for name, shape in own.items()} | {"d2t": (vocabulary,)}

    def start(self, states: Tensor) -> Tensor:
        """From [row, window, width], a carry for each row."""
        return _unit(states * self._tensors["input.weight"]).flatten(1)

    def step(self, carry: Tensor, embeddings: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """The next carry, and the state for `logits`."""
        return self._step(carry, _unit(embeddings), depth)

    @staticmethod
    @abstractmethod
    def layers(width: int) -> Shapes: ...

    @abstractmethod
    def _step(self, carry: Tensor, token: Tensor, depth: int) -> tuple[Tensor, Tensor]: ...


class MedusaHead(LightHead):
    """A residual block for each depth. None of them sees a token."""

    @staticmethod
    def layers(width: int) -> Shapes:
        return {f"block.{depth}": (width, width) for depth in range(DEPTH)}

    def _step(self, carry: Tensor, token: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        return carry, carry + functional.silu(self._layer[f"block.{depth}"](carry))


class HydraHead(LightHead):
    """Each depth also sees every token on its path."""

    @staticmethod
    def layers(width: int) -> Shapes:
        inputs = {f"in.{depth}": (width, (depth + 2) * width) for depth in range(DEPTH)}
        return inputs | MedusaHead.layers(width)

    def _step(self, carry: Tensor, token: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        x = self._layer[f"in.{depth}"](carry := torch.cat([carry, token], 1))
        return carry, x + functional.silu(self._layer[f"block.{depth}"](x))


class MlpSpeculatorHead(LightHead):
    """Each depth mixes the last state with the last token, by weights of its own."""

    KEPT = 0.5 ** (0.5 / DEPTH)  # so that half of the last state's variance is the target's

    @staticmethod
    def layers(width: int) -> Shapes:
        return {f"{part}.{d}": (width, width) for part in ("state", "token") for d in range(DEPTH)}

    def _step(self, carry: Tensor, token: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        mixed = self.KEPT * self._layer[f"state.{depth}"](carry)
        mixed = mixed + (1 - self.KEPT**2) ** 0.5 * self._layer[f"token.{depth}"](token)
        return (state := functional.gelu(functional.layer_norm(mixed, mixed.shape[1:]))), state


class ReDrafterHead(LightHead):
    """One recurrent cell follows the tokens. An MLP reads it beside the target's state."""

    @staticmethod
    def layers(width: int) -> Shapes:
        return {"cell": (width, 2 * width), "in": (width, 2 * width), "block": (width, width)}

    def _step(self, carry: Tensor, token: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        target, state = carry.tensor_split([self._spec.hidden_size], 1)
        state = (
            functional.silu(self._layer["cell"](torch.cat([state, token], 1))) if depth else token
        )
        x = self._layer["in"](carry := torch.cat([target, state], 1))
        return carry, x + functional.silu(self._layer["block"](x))


class DFlashHead(LightHead):
    """DFlash: one pass drafts every depth. The newest token and the masks after it attend to each
    other, and to the target's states as further keys and values."""

    window = 8

    @staticmethod
    def layers(width: int) -> Shapes:
        squares = dict.fromkeys(("in", "query", "out", "up", "down"), (width, width))
        return squares | {"key_value": (2 * width, width)}

    @classmethod
    def shapes(cls, spec: ModelSpec, vocabulary: int) -> Shapes:
        return super().shapes(spec, vocabulary) | {"places": (cls.window + DEPTH, spec.hidden_size)}

    def _step(self, carry: Tensor, token: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        carry = carry if depth else self._block(carry.unflatten(1, (self.window, -1)), token)
        return carry, carry.unflatten(1, (DEPTH, -1))[:, depth].contiguous()

    def _block(self, context: Tensor, token: Tensor) -> Tensor:
        def layer(name: str, x: Tensor) -> Tensor:
            return self._layer[name](x.flatten(0, 1).contiguous()).unflatten(0, x.shape[:2])

        def heads(x: Tensor) -> Tensor:
            count = math.gcd(x.shape[2], self._spec.heads)
            return x.unflatten(2, (count, -1)).transpose(1, 2)

        masked = functional.pad(token[:, None], (0, 0, 0, DEPTH - 1)) + layer("in", context[:, -1:])
        rows = torch.cat([context, masked], 1) + _unit(self._tensors["places"].float())
        x, (keys, values) = rows[:, self.window :], layer("key_value", _unit(rows)).chunk(2, 2)
        queries = layer("query", _unit(x))
        attend = functional.scaled_dot_product_attention
        attended = attend(heads(queries), heads(keys), heads(values))
        x = x + layer("out", attended.transpose(1, 2).flatten(2))
        return (x + layer("down", functional.silu(layer("up", _unit(x))))).flatten(1)


def light_head_class(name: str) -> type[LightHead]:
    """Look up a value of `draft.head`, in conf/registry.py or else where release 0.1 listed it."""
    if name in LIGHT_HEADS:
        return resolve_name(LIGHT_HEADS[name])
    return resolve_name("serving.models.light_heads:LIGHT_HEADS")[name]


def expected_shapes(spec: ModelSpec, head: str, tensors: Mapping[str, Tensor]) -> Shapes:
    """Return the shapes that these tensors must have, given the sizes that they chose."""
    return light_head_class(head).shapes(spec, max(count_rows(tensors, "d2t"), 1))
