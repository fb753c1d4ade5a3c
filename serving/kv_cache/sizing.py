"""Sizes the KV cache and the batch: as configured, or else as suits the device."""

import logging
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from conf.errors import UserError
from conf.schema import EngineConfig
from serving.core.batch import PAGE_SIZE, pages_for
from serving.kv_cache.workspace import measure_workspace
from serving.models.causal_lm import CausalLM
from serving.models.spec import ModelSpec
from serving.ops.base import NO_EXTRAS, CacheExtras

log = logging.getLogger(__name__)

MAX_SAMPLED_ROWS = 384  # beyond which draft rows are not expected to pay
SNAPSHOTS = 16  # of recurrent states, that the prefix cache keeps even under a full batch


@dataclass(frozen=True)
class EngineLimits:
    cache_tokens: int
    max_requests: int
    max_batch_tokens: int
    prefill_chunk: int


class Reserved(NamedTuple):
    """The bytes of a GPU that others will take after the cache has been sized."""

    drafter: int = 0  # within `engine.memory_share`
    trainer: int = 0  # in another process


def default_max_requests(on_gpu: bool) -> int:
    return 64 if on_gpu else 16


def limits_for(
    target: CausalLM, config: EngineConfig, max_rows: int, reserved: Reserved
) -> EngineLimits:
    """`max_rows` is `draft.max_rows`."""
    on_gpu = target.backend.device.type == "cuda"
    defaults = (
        _gpu_defaults(target, config, max_rows, reserved) if on_gpu else _cpu_defaults(config)
    )
    return EngineLimits(
        cache_tokens=config.cache_tokens or defaults.cache_tokens,
        max_requests=config.max_requests or defaults.max_requests,
        max_batch_tokens=config.max_batch_tokens or defaults.max_batch_tokens,
        prefill_chunk=config.prefill_chunk or defaults.prefill_chunk,
    )


def extras_for(spec: ModelSpec, limits: EngineLimits, max_rows: int) -> CacheExtras:
    """Size the recurrent states, or else the sliding-window layers' pages if they can be fewer."""
    requests = limits.max_requests
    if spec.state_size:
        return CacheExtras(states=requests + SNAPSHOTS, draft_rows=requests * (max_rows - 1))
    # A window, a chunk and a draft may each start and end within a page.
    pages = requests * (pages_for(max(spec.windows) + max_rows) + 3)
    pages += pages_for(max(limits.max_batch_tokens, limits.prefill_chunk) + limits.prefill_chunk)
    if any(spec.windows) and pages < limits.cache_tokens // PAGE_SIZE:
        return CacheExtras(window_pages=pages)
    return NO_EXTRAS


def bytes_per_token(target: CausalLM, extras: CacheExtras = NO_EXTRAS) -> int:
    """Count a cache slot's bytes on the fullest rank: the keys and values of the target and of an
    EAGLE-3 head, and the features."""
    spec = target.spec
    head_kv_size = 2 * spec.kv_heads * spec.head_dim
    windowed = False if extras.window_pages else None
    kv_size = spec.kv_size(target.executor.group.size, windowed=windowed) + head_kv_size
    return kv_size * target.backend.dtype.itemsize + spec.feature_size * torch.bfloat16.itemsize


def cache_that_fits(
    target: CausalLM, config: EngineConfig, free_bytes: int, extras: CacheExtras = NO_EXTRAS
) -> int:
    """Return the most cache slots that fit in GPU memory, or refuse if that is too few."""
    spec, ranks = target.spec, target.executor.group.size
    window_size = extras.window_pages * PAGE_SIZE * spec.kv_size(ranks, windowed=True)
    # A draft token's records are under a 32nd of a state.
    state_size = (extras.states + extras.draft_rows // 32) * spec.state_size // ranks
    slots = max(free_bytes - 4 * state_size, 0) // bytes_per_token(target)
    if slots > extras.window_pages * PAGE_SIZE > 0:
        free_bytes -= window_size * target.backend.dtype.itemsize
        slots = free_bytes // bytes_per_token(target, extras)
    tokens = slots // PAGE_SIZE * PAGE_SIZE
    needed = config.cache_tokens or 8 * PAGE_SIZE
    if tokens < needed:
        raise UserError(
            f"beside the weights, engine.memory_share={config.memory_share} of the GPU has room for"
            f" a cache of {tokens} tokens, not {needed}; raise it, lower engine.context, or use"
            " weights=int8"
        )
    return tokens


def _cpu_defaults(config: EngineConfig) -> EngineLimits:
    return EngineLimits(
        cache_tokens=max(pages_for(config.context or 0) * PAGE_SIZE, 8192),
        max_requests=default_max_requests(on_gpu=False),
        max_batch_tokens=192,
        prefill_chunk=48,
    )


def _gpu_defaults(
    target: CausalLM, config: EngineConfig, max_rows: int, reserved: Reserved
) -> EngineLimits:
    max_requests = config.max_requests or default_max_requests(on_gpu=True)
    # A small model would otherwise fill a large device with pages that nothing can use.
    context = config.context or target.spec.context
    useful = 2 * max_requests * pages_for(context) * PAGE_SIZE
    limits = EngineLimits(
        cache_tokens=config.cache_tokens or useful,
        max_requests=max_requests,
        max_batch_tokens=config.max_batch_tokens or 1024,
        prefill_chunk=config.prefill_chunk or 256,
    )
    extras = extras_for(target.spec, limits, max_rows)

    context = min(context, cache_that_fits(target, config, _free_bytes(target, config), extras))
    sampled_rows = min(max_requests * max_rows, max(max_requests, MAX_SAMPLED_ROWS))
    rows = max(limits.max_batch_tokens, sampled_rows)
    taken = measure_workspace(target, rows, context, sampled_rows) + reserved.drafter
    fits = cache_that_fits(target, config, _free_bytes(target, config) - taken, extras)
    try:
        free = _free_bytes(target, config, reserved.trainer)
        fits = cache_that_fits(target, config, free - taken, extras)
    except UserError:  # serving never depends on learning
        log.warning(
            "The GPU has no room for the trainer's %.1f GB, so learning may fail;"
            " set placement.trainer=own, or use quantised weights",
            reserved.trainer / 1e9,
        )
    return replace(limits, cache_tokens=min(fits, useful))


def _free_bytes(target: CausalLM, config: EngineConfig, for_others: int = 0) -> int:
    """Return what is left of the engine's share of its GPU, with some kept for other processes."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(target.backend.device)
    held = torch.cuda.memory_reserved(target.backend.device)
    return min(int(total * config.memory_share) - held, free - for_others)
