"""Reads the settings that many families' transformers configs share."""

from typing import Any

import torch

from conf.errors import UserError
from serving.layers.rotary import RotaryEmbedding

ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")


def read_rotary(config: Any, head_dim: int) -> RotaryEmbedding:
    # Importing transformers takes seconds, which a process that is handed a spec need not spend.
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    if rope["rope_type"] not in ROPE_TYPES or rope.get("partial_rotary_factor", 1) != 1:
        raise UserError(
            f"rope scaling {rope} is not supported; use whole-head {', '.join(ROPE_TYPES)}"
        )
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, head_dim, 2).float() / head_dim
        frequencies, gain = 1.0 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return RotaryEmbedding(tuple(frequencies.tolist()), gain)


def read_sliding_windows(config: Any) -> tuple[int, ...]:
    """Return each layer's sliding window, or 0. Without `layer_types`, all layers have the same."""
    window = config.sliding_window or 0
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
