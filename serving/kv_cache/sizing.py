"""The sizes of the cache and of a pass: as configured, or else as suits the back end."""

from dataclasses import dataclass, replace

import torch

from conf.errors import UserError
from conf.schema import EngineConfig
from serving.models.llama import Target
from serving.ops.base import PAGE

WORKSPACE_BYTES = 3 << 29  # on a GPU, for activations, logits, graphs and the head's weights


@dataclass(frozen=True)
class Limits:
    cache_tokens: int
    max_requests: int
    max_batch_tokens: int
    prefill_chunk: int


def usual_requests(on_gpu: bool) -> int:
    return 64 if on_gpu else 16


def limits_for(target: Target, config: EngineConfig) -> Limits:
    limits = Limits(
        max(-(-(config.context or 0) // PAGE) * PAGE, 8192), usual_requests(False), 192, 48
    )
    if (device := target.backend.device).type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        room = min(free, int(total * config.memory_share) - torch.cuda.memory_reserved(device))
        requests = config.max_requests or usual_requests(True)
        # A small model would otherwise fill a large device with pages that nothing can use.
        useful = 2 * requests * -(-(config.context or target.spec.context) // PAGE) * PAGE
        limits = Limits(min(cache_that_fits(target, config, room), useful), requests, 1024, 256)
    return replace(limits, **{key: n for key in vars(limits) if (n := getattr(config, key))})


def bytes_per_token(target: Target) -> int:
    """Keys and values for the largest shard's layers and the head's one, and bfloat16 features."""
    spec = target.spec
    heads = spec.layers * -(-spec.kv_heads // target.ranks.group.size) + spec.kv_heads
    return 2 * heads * spec.head_dim * target.backend.dtype.itemsize + 4 * spec.width * 2


def cache_that_fits(target: Target, config: EngineConfig, room: int) -> int:
    tokens = max(room - WORKSPACE_BYTES, 0) // bytes_per_token(target) // PAGE * PAGE
    if tokens < (needed := config.cache_tokens or 8 * PAGE):
        raise UserError(
            f"beside the weights, engine.memory_share={config.memory_share} of the GPU has room for"
            f" a cache of {tokens} tokens, not {needed}; raise it, or use weights=int8"
        )
    return tokens
