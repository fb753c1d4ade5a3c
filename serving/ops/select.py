"""Chooses a back end and its thread count for this machine."""

import contextlib
import logging
import os
from pathlib import Path

import torch

from conf.errors import UserError
from conf.schema import EngineConfig
from serving.ops.base import Backend
from serving.ops.reference.backend import TorchBackend

log = logging.getLogger(__name__)

ANY_CPU = ("auto", "cpu")


def has_bfloat16(device: str) -> bool:
    return torch.cuda.is_available() if device == "cuda" else torch.cpu._is_avx512_bf16_supported()


def usable_cores(system: Path = Path("/sys")) -> int:
    """Count the physical cores that this process's affinity mask and CPU quota allow."""
    cpus = os.sched_getaffinity(0)
    cores = len(cpus)
    with contextlib.suppress(OSError):
        siblings = "devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({(system / siblings.format(cpu)).read_text() for cpu in cpus})
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no such controller, or "max"
            text = " ".join((system / "fs/cgroup" / name).read_text() for name in files)
            quota, period = map(int, text.split())
            if quota > 0:
                cores = min(cores, max(quota // period, 1))
    return cores


def select_backend(config: EngineConfig, head_dim: int) -> Backend:
    """Make the configured back end, or under "auto" the fastest that can run here.

    This also sets torch's thread count, which belongs to the whole process.
    """
    backend = _make_backend(config, head_dim)
    backend.kv_cache = config.kv_cache
    return backend


def _make_backend(config: EngineConfig, head_dim: int) -> Backend:
    name = config.backend
    threads = config.threads or usable_cores()
    if name == "cuda" or (name == "auto" and torch.cuda.is_available()):
        try:
            return _cuda_backend(config.exact)
        except UserError as reason:
            if name == "cuda":
                raise
            log.warning("Not using the GPU: %s", reason)
    if name != "torch":
        try:
            return _cpu_backend(name, threads, head_dim)
        except UserError as reason:
            if name not in ANY_CPU:
                raise
            log.warning("Using the much slower torch back end: %s", reason)
    torch.set_num_threads(threads)
    return TorchBackend()


def _cuda_backend(exact: bool) -> Backend:
    if not torch.cuda.is_available():
        raise UserError(
            "the CUDA back end needs an NVIDIA GPU, a CUDA build of torch, and a driver for it"
        )
    if torch.version.cuda is None or torch.cuda.get_device_capability() < (8, 0):
        raise UserError("the CUDA back end needs an NVIDIA GPU with bfloat16: Ampere or later")
    try:
        from serving.ops.cuda.backend import CudaBackend
    except ImportError as error:
        raise UserError(f"the CUDA back end needs triton ({error})") from None
    return CudaBackend(torch.device("cuda"), torch.bfloat16, exact)


def _cpu_backend(name: str, threads: int, head_dim: int) -> Backend:
    try:
        from serving.ops.cpu import backend as cpu
    except ImportError:
        raise UserError(
            "the CPU kernels were not built for this version; reinstall with a C compiler"
        ) from None
    if head_dim % 16:
        raise UserError(f"the CPU kernels need a head size divisible by 16, not {head_dim}")
    usable = cpu.instruction_sets()
    if name not in (*ANY_CPU, *usable):
        raise UserError(
            f"this processor cannot run engine.backend={name}, only {', '.join(usable)}"
        )
    torch.set_num_threads(1)  # idle torch threads would spin on the kernels' cores
    return cpu.CpuBackend(usable[0] if name in ANY_CPU else name, threads)
