"""Weight-only int8 quantisation, with one scale for each block of an output's inputs."""

import torch
from torch import Tensor
from torch.nn import functional

from serving.ops.quant.matrix import BLOCK

CHUNK_ROWS = 1024  # quantised at a time, which keeps the float32 copies small


def pad_inputs(weight: Tensor) -> Tensor:
    """Pad an [outputs, inputs] matrix with zeros to a whole number of blocks."""
    missing = -weight.shape[1] % BLOCK
    return functional.pad(weight, (0, missing)) if missing else weight


def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 values [outputs, blocks, BLOCK] and bfloat16 scales [outputs, blocks, 1]."""
    values, scales = [], []
    for rows in weight.split(CHUNK_ROWS):
        blocks = pad_inputs(rows).float().unflatten(1, (-1, BLOCK))
        scale = (blocks.abs().amax(-1, keepdim=True) / 127).clamp_min(1e-30).bfloat16()
        values.append((blocks / scale).round().clamp(-127, 127).to(torch.int8))
        scales.append(scale)
    return torch.cat(values), torch.cat(scales)


def round_trip(weight: Tensor) -> Tensor:
    """Quantise and dequantise, which gives the float32 weights that the int8 kernels use."""
    values, scales = quantise(weight)
    return (values * scales.float()).flatten(1)[:, : weight.shape[1]].contiguous()
