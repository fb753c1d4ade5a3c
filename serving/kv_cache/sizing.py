"""The sizes of the cache and of a pass: as configured, or else as suits the back end."""

from dataclasses import dataclass, replace

import torch

from conf.errors import UserError
from conf.schema import EngineConfig
from serving.core.batch import PAGE_SIZE
from serving.models.causal_lm import CausalLM

WORKSPACE_BYTES = 3 << 29  # on a GPU, for activations, logits, graphs and the head's weights


@dataclass(frozen=True)
class EngineLimits:
    cache_tokens: int
    max_requests: int
    max_batch_tokens: int
    prefill_chunk: int


def default_max_requests(on_gpu: bool) -> int:
    return 64 if on_gpu else 16


def limits_for(target: CausalLM, config: EngineConfig) -> EngineLimits:
    limits = EngineLimits(
        max(-(-(config.context or 0) // PAGE_SIZE) * PAGE_SIZE, 8192),
        default_max_requests(False),
        192,
        48,
    )
    if (device := target.backend.device).type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        room = min(free, int(total * config.memory_share) - torch.cuda.memory_reserved(device))
        requests = config.max_requests or default_max_requests(True)
        # A small model would otherwise fill a large device with pages that nothing can use.
        useful = 2 * requests * -(-(config.context or target.spec.context) // PAGE_SIZE) * PAGE_SIZE
        limits = EngineLimits(
            min(cache_that_fits(target, config, room), useful), requests, 1024, 256
        )
    return replace(limits, **{key: n for key in vars(limits) if (n := getattr(config, key))})


def bytes_per_token(target: CausalLM) -> int:
    """Keys and values for the largest shard's layers and the head's one, and bfloat16 features."""
    spec = target.spec
    head_kv_size = 2 * spec.kv_heads * spec.head_dim
    kv_size = spec.kv_size(target.executor.group.size) + head_kv_size
    return kv_size * target.backend.dtype.itemsize + spec.feature_size * 2


def cache_that_fits(target: CausalLM, config: EngineConfig, room: int) -> int:
    tokens = max(room - WORKSPACE_BYTES, 0) // bytes_per_token(target) // PAGE_SIZE * PAGE_SIZE
    if tokens < (needed := config.cache_tokens or 8 * PAGE_SIZE):
        raise UserError(
            f"beside the weights, engine.memory_share={config.memory_share} of the GPU has room for"
            f" a cache of {tokens} tokens, not {needed}; raise it, or use weights=int8"
        )
    return tokens
