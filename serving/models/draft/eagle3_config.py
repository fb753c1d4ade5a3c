"""The settings of an EAGLE-3 head that was trained elsewhere, where they are not the target's."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from serving.layers.rotary import RotaryEmbedding
from serving.models.spec import ModelSpec

CONFIG = "config"  # a tensor of JSON bytes, so that the settings go wherever the weights do


@dataclass(frozen=True)
class HeadConfig:
    """Any other norm that a head has, such as EAGLE-3.1's on its inputs, shows in its tensors."""

    heads: int
    kv_heads: int
    eps: float
    rotary: RotaryEmbedding
    norm_before_residual: bool = False  # the residual stream starts from the normalised state
    norm_output: bool = False  # the next depth reads the state after the final norm (EAGLE-3.1)
    # What `rotary` was computed from, in transformers' terms, for an export.
    rope_parameters: dict[str, Any] | None = field(default=None, compare=False)

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], spec: ModelSpec) -> Self:
        """Read them from a head, or else from its target. Raise ValueError if damaged."""
        if CONFIG not in tensors:
            return cls(spec.heads, spec.kv_heads, spec.eps, spec.rotary)
        try:
            fields = json.loads(bytes(tensors[CONFIG].tolist()))
            rotary = fields.pop("rotary")
            return cls(
                rotary=RotaryEmbedding(tuple(rotary["frequencies"]), rotary["gain"]), **fields
            )
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"its {CONFIG} is damaged: {error}") from None

    def as_tensor(self) -> Tensor:
        return torch.tensor(list(json.dumps(asdict(self)).encode()), dtype=torch.uint8)
