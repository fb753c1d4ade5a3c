"""Weight-only int8, with one scale for each block of an output's inputs."""

import torch
from torch import Tensor
from torch.nn import functional

BLOCK = 32


def pad_inputs(weight: Tensor) -> Tensor:
    missing = -weight.shape[1] % BLOCK
    return functional.pad(weight, (0, missing)) if missing else weight


def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """int8 values [outputs, blocks, BLOCK] and bfloat16 scales [outputs, blocks, 1]."""
    blocks = pad_inputs(weight).float().unflatten(1, (-1, BLOCK))
    scales = (blocks.abs().amax(-1, keepdim=True) / 127).clamp_min(1e-30).bfloat16()
    return (blocks / scales).round().clamp(-127, 127).to(torch.int8), scales


def round_trip(weight: Tensor) -> Tensor:
    values, scales = quantise(weight)
    return (values * scales.float()).flatten(1)[:, : weight.shape[1]].contiguous()
