"""Reads the settings that many families' transformers configs share."""

from typing import Any

import torch

from conf.errors import UserError
from serving.layers.rotary import RotaryEmbedding
from serving.ops.base import Activation

ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")
ACTIVATIONS = {Activation.GELU: "gelu_pytorch_tanh"}  # the others are called silu


def read_dimensions(
    config: Any, activation: Activation, partial_rope: bool = False
) -> dict[str, Any]:
    """Read the fields that every `ModelSpec` has, for a model with no sliding windows."""
    expected = ACTIVATIONS.get(activation, "silu")
    named = getattr(config, "hidden_activation", None) or config.hidden_act
    if named != expected or getattr(config, "rope_interleaved", False):
        raise UserError(f"only the {expected} activation and non-interleaved rope are supported")
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    layer_type = "sliding_attention" if "sliding_attention" in config.rope_parameters else None
    return {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "heads": heads,
        "kv_heads": config.num_key_value_heads,
        "head_dim": head_dim,
        "windows": (0,) * config.num_hidden_layers,
        "context": config.max_position_embeddings,
        "eps": config.rms_norm_eps,
        "rotary": read_rotary(config, head_dim, layer_type, partial=partial_rope),
        "tied": config.tie_word_embeddings,
    }


def read_rotary(
    config: Any,
    head_dim: int,
    layer_type: str | None = None,
    *,
    partial: bool = False,
    length: int | None = None,
) -> RotaryEmbedding:
    """Read the rope, of one type of layer if the family has several.

    With `partial`, the family may rotate only a part of each head. `length` is LongRoPE's.
    """
    # Importing transformers takes seconds, which a process that is handed a spec need not spend.
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, share = rope["rope_type"], rope.get("partial_rotary_factor", 1)
    is_usual = kind in ROPE_TYPES and (partial or share == 1)
    if not (
        is_usual or (partial and kind == "longrope") or (layer_type and kind == "proportional")
    ):
        raise UserError(
            f"rope scaling {rope} is not supported; use whole-head {', '.join(ROPE_TYPES)}"
        )
    if kind == "default":
        size = int(head_dim * share)
        frequencies, gain = (
            1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size),
            1.0,
        )
    else:
        frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length, layer_type=layer_type)
    return RotaryEmbedding(tuple(frequencies.tolist()), gain)


def read_sliding_windows(config: Any) -> tuple[int, ...]:
    """Return each layer's sliding window, or 0. Without `layer_types`, all layers have the same."""
    window = config.sliding_window or 0
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
