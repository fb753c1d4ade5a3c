"""Reads the settings that only some architectures have from a GGUF file's metadata."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any

import torch

from conf.errors import UserError
from serving.models.loader.checkpoint import dequantised
from serving.models.loader.gguf.header import Header

Config = dict[str, Any]

LOCAL, GLOBAL = "sliding_attention", "full_attention"
ROPE_FACTORS = "rope_freqs.weight"  # what each of the rope's frequencies is divided by
LONG_ROPE_FACTORS = {kind: f"rope_factors_{kind}.weight" for kind in ("short", "long")}
GEMMA_3_27B_LAYERS = 62


@dataclass(frozen=True)
class Settings:
    """The metadata under one architecture's name."""

    header: Header
    family: str

    def get(self, key: str, default: Any = None) -> Any:
        return self.header.metadata.get(f"{self.family}.{key}", default)

    def size(self, key: str, default: int | None = None, limit: float | None = None) -> int:
        """Read a positive integer: the first, where Gemma 4 has one for each layer."""
        listed = self.get(key)
        if (
            self.family == "gemma4"
            and isinstance(listed, list)
            and listed
            and isinstance(listed[0], int)
        ):
            value = listed[0]
        else:
            value = self.header.value(f"{self.family}.{key}", int, default)
        if (
            not 0
            < value
            <= (limit or max(max(each.shape) for each in self.header.tensors.values()))
        ):
            raise UserError(f"{self.header.path} is corrupt: {self.family}.{key} is {value}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.header.value(f"{self.family}.{key}", float, default)
        if not 0 < value < inf:
            raise UserError(f"{self.header.path} is corrupt: {self.family}.{key} is {value}")
        return value

    def vector(self, name: str) -> list[float]:
        if name not in self.header.tensors:
            raise UserError(f"{self.header.path} lacks the tensor {name}")
        stored = self.header.tensors[name]
        return dequantised(stored.read(torch.arange(stored.shape[0]))).float().tolist()


def _experts(settings: Settings, config: Config) -> Config:
    return {
        "num_local_experts": settings.size("expert_count"),
        "num_experts_per_tok": settings.size("expert_used_count"),
    }


def _qwen_experts(settings: Settings, config: Config) -> Config:
    return {
        "num_experts": settings.size("expert_count"),
        "num_experts_per_tok": settings.size("expert_used_count"),
        "moe_intermediate_size": settings.size("expert_feed_forward_length"),
        "shared_expert_intermediate_size": settings.get("expert_shared_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _granite(settings: Settings, config: Config) -> Config:
    return {
        "attention_multiplier": settings.positive("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": settings.positive("embedding_scale", 1.0),
        "residual_multiplier": settings.positive("residual_scale", 1.0),
        "logits_scaling": settings.positive("logit_scale", 1.0),
    }


def _gpt_oss(settings: Settings, config: Config) -> Config:
    return {
        "intermediate_size": settings.size("expert_feed_forward_length"),
        "sliding_window": settings.size("attention.sliding_window", limit=inf),
        "rope_parameters": {"truncate": False} | config["rope_parameters"],
    }


def _phi3(settings: Settings, config: Config) -> Config:
    if LONG_ROPE_FACTORS["long"] not in settings.header.tensors:
        return {}
    original = settings.size("rope.scaling.original_context_length", limit=inf)
    rope = {f"{kind}_factor": settings.vector(name) for kind, name in LONG_ROPE_FACTORS.items()}
    return {
        "original_max_position_embeddings": original,
        "rope_parameters": config["rope_parameters"] | rope | {"rope_type": "longrope"},
    }


def _gemma(settings: Settings, config: Config) -> Config:
    local = {"rope_type": "default", "rope_theta": settings.positive("rope.freq_base_swa", 10000.0)}
    return {
        "sliding_window": settings.size("attention.sliding_window", limit=inf),
        "final_logit_softcapping": settings.get("final_logit_softcapping"),
        "rope_parameters": {LOCAL: local, GLOBAL: config["rope_parameters"]},
    }


def _gemma3(settings: Settings, config: Config) -> Config:
    """The file lacks the scale of the scores, which only the largest model has of its own."""
    if config["num_hidden_layers"] == GEMMA_3_27B_LAYERS:
        return {"query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]}
    return {"query_pre_attn_scalar": config["head_dim"]}


def _gemma4(settings: Settings, config: Config) -> Config:
    header, layers = settings.header, config["num_hidden_layers"]
    is_local = header.value("gemma4.attention.sliding_window_pattern", list)
    kv_heads, sizes = settings.get("attention.head_count_kv"), settings.get("feed_forward_length")
    factors = settings.vector(ROPE_FACTORS)  # huge for the frequencies that are not used
    rope = config["rope_parameters"]
    rope[GLOBAL] |= {
        "rope_type": "proportional",
        "partial_rotary_factor": factors.count(1) / len(factors),
    }
    first_global = next((index for index, local in enumerate(is_local) if not local), layers)
    return {
        "layer_types": [LOCAL if local else GLOBAL for local in is_local],
        "global_head_dim": config["head_dim"],
        "head_dim": settings.size("attention.key_length_swa"),
        "num_global_key_value_heads": kv_heads[-1] if isinstance(kv_heads, list) else None,
        "attention_k_eq_v": f"blk.{first_global}.attn_v.weight" not in header.tensors,
        "num_kv_shared_layers": settings.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": isinstance(sizes, list) and sizes[0] != sizes[-1],
        "hidden_size_per_layer_input": settings.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": bool(settings.get("expert_count")),
        "num_experts": settings.get("expert_count"),
        "top_k_experts": settings.get("expert_used_count"),
        "moe_intermediate_size": settings.get("expert_feed_forward_length"),
    }


def _qwen35(settings: Settings, config: Config) -> Config:
    layers = config["num_hidden_layers"] - settings.get("nextn_predict_layers", 0)
    heads = settings.size("ssm.time_step_rank")
    is_recurrent = [f"blk.{index}.ssm_a" in settings.header.tensors for index in range(layers)]
    return {
        "num_hidden_layers": layers,
        "layer_types": ["linear_attention" if each else GLOBAL for each in is_recurrent],
        "linear_conv_kernel_dim": settings.size("ssm.conv_kernel"),
        "linear_key_head_dim": settings.size("ssm.state_size"),
        "linear_num_key_heads": settings.size("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": settings.size("ssm.inner_size") // heads,
    }


# For each of llama.cpp's architectures: transformers' model type, and what reads its own settings.
# Mistral and Mixtral are converted as llama.
ARCHITECTURES: dict[str, tuple[str, tuple[Callable[[Settings, Config], Config], ...]]] = {
    "llama": ("llama", ()),
    "qwen2": ("qwen2", ()),
    "qwen3": ("qwen3", ()),
    "qwen3moe": ("qwen3_moe", (_qwen_experts,)),
    "qwen35": ("qwen3_5_text", (_qwen35,)),
    "qwen35moe": ("qwen3_5_moe_text", (_qwen35, _qwen_experts)),
    "gpt-oss": ("gpt_oss", (_experts, _gpt_oss)),
    "gemma3": ("gemma3_text", (_gemma, _gemma3)),
    "gemma4": ("gemma4_text", (_gemma, _gemma4)),
    "granite": ("granite", (_granite,)),
    "granitemoe": ("granitemoe", (_granite, _experts)),
    "phi3": ("phi3", (_phi3,)),
    "smollm3": ("smollm3", ()),
}
MIXTRAL = ("mixtral", (_experts,))
