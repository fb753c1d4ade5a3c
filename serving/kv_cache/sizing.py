"""Sizes the KV cache and the batch: as configured, or else as suits the device."""

from dataclasses import dataclass

import torch

from conf.errors import UserError
from conf.schema import EngineConfig
from serving.core.batch import PAGE_SIZE, pages_for
from serving.models.causal_lm import CausalLM

WORKSPACE_BYTES = 1536 << 20  # on a GPU, for activations, logits, graphs and the head's weights


@dataclass(frozen=True)
class EngineLimits:
    cache_tokens: int
    max_requests: int
    max_batch_tokens: int
    prefill_chunk: int


def default_max_requests(on_gpu: bool) -> int:
    return 64 if on_gpu else 16


def limits_for(target: CausalLM, config: EngineConfig) -> EngineLimits:
    on_gpu = target.backend.device.type == "cuda"
    defaults = _gpu_defaults(target, config) if on_gpu else _cpu_defaults(config)
    return EngineLimits(
        cache_tokens=config.cache_tokens or defaults.cache_tokens,
        max_requests=config.max_requests or defaults.max_requests,
        max_batch_tokens=config.max_batch_tokens or defaults.max_batch_tokens,
        prefill_chunk=config.prefill_chunk or defaults.prefill_chunk,
    )


def bytes_per_token(target: CausalLM) -> int:
    """Count a cache slot's bytes on the fullest rank: the keys and values of the target and of an
    EAGLE-3 head, and the features."""
    spec = target.spec
    head_kv_size = 2 * spec.kv_heads * spec.head_dim
    kv_size = spec.kv_size(target.executor.group.size) + head_kv_size
    return kv_size * target.backend.dtype.itemsize + spec.feature_size * torch.bfloat16.itemsize


def cache_that_fits(target: CausalLM, config: EngineConfig, free_bytes: int) -> int:
    """Return the most cache slots that fit in GPU memory, or refuse if that is too few."""
    slots = max(free_bytes - WORKSPACE_BYTES, 0) // bytes_per_token(target)
    tokens = slots // PAGE_SIZE * PAGE_SIZE
    needed = config.cache_tokens or 8 * PAGE_SIZE
    if tokens < needed:
        raise UserError(
            f"beside the weights, engine.memory_share={config.memory_share} of the GPU has room for"
            f" a cache of {tokens} tokens, not {needed}; raise it, or use weights=int8"
        )
    return tokens


def _cpu_defaults(config: EngineConfig) -> EngineLimits:
    return EngineLimits(
        cache_tokens=max(pages_for(config.context or 0) * PAGE_SIZE, 8192),
        max_requests=default_max_requests(on_gpu=False),
        max_batch_tokens=192,
        prefill_chunk=48,
    )


def _gpu_defaults(target: CausalLM, config: EngineConfig) -> EngineLimits:
    device = target.backend.device
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    left_of_share = int(total * config.memory_share) - torch.cuda.memory_reserved(device)
    fits = cache_that_fits(target, config, min(free, left_of_share))
    max_requests = config.max_requests or default_max_requests(on_gpu=True)
    # A small model would otherwise fill a large device with pages that nothing can use.
    useful = 2 * max_requests * pages_for(config.context or target.spec.context) * PAGE_SIZE
    return EngineLimits(
        cache_tokens=min(fits, useful),
        max_requests=max_requests,
        max_batch_tokens=1024,
        prefill_chunk=256,
    )
