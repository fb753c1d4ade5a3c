"""Rotary position embeddings (RoPE). The attention kernels apply the table that is built here."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class RotaryEmbedding:
    frequencies: tuple[float, ...]  # one for each pair of a head's dimensions, after any scaling
    gain: float = 1.0  # YaRN's attention factor

    @classmethod
    def identity(cls, head_dim: int) -> "RotaryEmbedding":
        """Return the rotation that changes nothing, for a model without RoPE."""
        return cls((0.0,) * (head_dim // 2))

    def __call__(self, positions: int) -> Tensor:
        """Return the table [positions, cos | sin]."""
        angles = torch.outer(torch.arange(positions).float(), torch.tensor(self.frequencies))
        return torch.cat([angles.cos(), angles.sin()], 1) * self.gain
