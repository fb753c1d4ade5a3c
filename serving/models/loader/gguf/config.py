"""Translates a GGUF file's metadata into the config.json that its model was converted from."""

from math import inf
from typing import Any

from gguf import TokenType

from conf.errors import UserError
from serving.models.loader.gguf.family_config import ARCHITECTURES, MIXTRAL, Settings
from serving.models.loader.gguf.header import Header
from serving.models.registry import FAMILIES

YARN_KEYS = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
# A file names few of the tokens that end a reply, so these count too if they are control tokens.
END_TOKENS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"}
END_TOKENS |= {"<|end|>", "<|return|>", "<|call|>", "<end_of_turn>", "<turn|>"}


def read_config(header: Header) -> dict[str, Any]:
    """Return the config, less Llama 3's rope scaling, which the file holds as a tensor."""
    family = header.value("general.architecture", str)
    if family not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise UserError(f"{header.path}: the architecture {family!r} is not supported; use {known}")
    if "token_embd.weight" not in header.tensors:
        raise UserError(f"{header.path} lacks the tensor token_embd.weight")
    settings = Settings(header, family)
    is_mixtral = family == "llama" and settings.get("expert_count")
    model_type, readers = MIXTRAL if is_mixtral else ARCHITECTURES[family]
    spec_class = next(each for each in FAMILIES if each.model_type == model_type)

    size = settings.size
    hidden_size = size("embedding_length")
    heads = size("attention.head_count")
    head_dim = size("attention.key_length", hidden_size // heads)
    context = size("context_length", limit=inf)
    rope = _rope_parameters(settings, context)
    rotated = size("rope.dimension_count", head_dim)
    if getattr(spec_class, "rotates_part_of_a_head", False):
        rope["partial_rotary_factor"] = rotated / head_dim
    elif rotated != head_dim:
        raise UserError(f"{header.path} rotates only part of each head, which is not supported")
    has_only_experts = family in ("qwen3moe", "qwen35moe")
    config = {
        "architectures": [spec_class.architecture],
        "model_type": model_type,
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": hidden_size if has_only_experts else size("feed_forward_length"),
        "num_hidden_layers": size("block_count", limit=len(header.tensors)),
        "num_attention_heads": heads,
        "num_key_value_heads": size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": context,
        "rms_norm_eps": settings.positive("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope,
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in header.tensors,
        "pad_token_id": None,
        "bos_token_id": header.metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": _end_tokens(header),
    }
    for read in readers:
        config |= read(settings, config)
    return config


def _rope_parameters(settings: Settings, context: int) -> dict[str, Any]:
    header, rope = settings.header, f"{settings.family}.rope"
    parameters: dict[str, Any] = {
        "rope_type": "default",
        "rope_theta": settings.positive("rope.freq_base", 10000.0),
    }
    kind = header.value(f"{rope}.scaling.type", str, "linear")
    if kind not in ("none", "linear", "yarn"):
        raise UserError(f"{header.path}: rope scaling {kind!r} is not supported")
    unsupported = ["yarn_ext_factor", "yarn_log_multiplier"]
    if settings.family != "phi3":  # whose factor follows from its two contexts
        unsupported.append("attn_factor")
    for key in unsupported:
        if header.metadata.get(f"{rope}.scaling.{key}", 1) != 1:
            raise UserError(f"{header.path}: {rope}.scaling.{key} is not supported")
    former_factor = header.value(f"{rope}.scale_linear", float, 0.0)
    factor = header.value(f"{rope}.scaling.factor", float, former_factor)
    if kind == "none" or factor in (0, 1):
        return parameters

    parameters |= {"rope_type": kind, "factor": settings.positive("rope.scaling.factor", factor)}
    if kind == "yarn":
        original = header.value(f"{rope}.scaling.original_context_length", int, context)
        parameters["original_max_position_embeddings"] = original if original > 0 else context
        if not header.value(f"{rope}.scaling.yarn_truncate", bool, True):
            parameters["truncate"] = False
        for key, name in YARN_KEYS.items():
            if f"{rope}.scaling.{key}" in header.metadata:
                parameters[name] = settings.positive(f"rope.scaling.{key}")
    return parameters


def _end_tokens(header: Header) -> list[int]:
    keys = [f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom")]
    # In gpt-oss's replies, <|end|> closes a message that another follows.
    names = (
        END_TOKENS - {"<|end|>"}
        if header.metadata["general.architecture"] == "gpt-oss"
        else END_TOKENS
    )
    ends = [header.value(key, int) for key in keys if key in header.metadata]
    tokens = header.value("tokenizer.ggml.tokens", list, [])
    types = header.value("tokenizer.ggml.token_type", list, [])
    for token, (text, kind) in enumerate(zip(tokens, types, strict=False)):
        if text in names and kind == TokenType.CONTROL:
            ends.append(token)
    return list(dict.fromkeys(ends))
