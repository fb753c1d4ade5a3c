"""Estimates the memory that a model's weights take, and refuses one that cannot fit."""

import contextlib
import math
import os
from pathlib import Path

import torch
from torch import Tensor

from conf.errors import UserError
from serving.models.loader.checkpoint import FIRST_ROWS, Checkpoint

MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
DRAFT_COPY_BITS = 4.5


def bits_per_weight(checkpoint: Checkpoint, int8: bool) -> float:
    """Return the bits of a weight as it is served, going by the MLPs or experts of one layer."""
    names = [name for name in checkpoint.spec.layer_tensors(0) if name.endswith("proj.weight")]
    matrix = checkpoint.matrix(
        next((name for name in names if ".up_" in name), names[-1]), FIRST_ROWS
    )
    if isinstance(matrix, Tensor):
        return 8.5 if int8 else 8 * matrix.itemsize
    return matrix.encoding.bits + 0.25  # with its scales


def check_fits(checkpoint: Checkpoint, int8: bool, device: torch.device, ranks: int) -> None:
    """Refuse a model whose weights alone are more than one rank's device has."""
    weights = _count_weights(checkpoint)
    bits = bits_per_weight(checkpoint, int8)
    needed, memory = (
        weights * min(bits, 16 if device.type == "cuda" else 32) / 8 / ranks,
        _memory_of(device),
    )
    if needed > memory:
        raise UserError(
            f"the model's weights need {needed / 1e9:.1f} GB on each rank, and the {device.type}"
            f" has {memory / 1e9:.1f} GB; use a quantised model, weights=int4 or tensor_parallel"
        )


def has_room_for_draft_copy(checkpoint: Checkpoint) -> bool:
    """Tell whether main memory, with the target in it, could take twice the target's 4-bit copy."""
    weights = _count_weights(checkpoint)
    within_limit = (
        _memory_of(torch.device("cpu")) - weights * bits_per_weight(checkpoint, False) / 8
    )
    free = min(within_limit, _available_memory())
    return free >= 2 * weights * DRAFT_COPY_BITS / 8


def _available_memory() -> int:
    """Read it from the kernel, as the engine must run without psutil."""
    fields = Path("/proc/meminfo").read_text().split()
    return 1024 * int(fields[fields.index("MemAvailable:") + 1])


def _count_weights(checkpoint: Checkpoint) -> int:
    return sum(map(math.prod, checkpoint.spec.tensor_shapes().values()))


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for file in MEMORY_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such controller, or "max"
            memory = min(memory, int(Path(file).read_text()))
    return memory
