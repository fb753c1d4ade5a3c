"""Random weights, for benchmarks in which only the shapes matter."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from serving.layers.rotary import RotaryEmbedding
from serving.models.draft.drafter import DrafterWeights
from serving.models.draft.eagle3 import head_shapes
from serving.models.families.llama import LlamaSpec
from serving.models.loader.checkpoint import Checkpoint, Part
from serving.models.spec import ModelSpec

HEAD_VOCABULARY = 4096
LLAMA_3_8B = LlamaSpec(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    heads=32,
    kv_heads=8,
    head_dim=128,
    windows=(0,) * 32,
    context=36864,
    eps=1e-5,
    rotary=RotaryEmbedding(tuple(500000 ** (-i / 64) for i in range(64))),
    tied=False,
)


@dataclass(frozen=True, kw_only=True)
class RandomCheckpoint(Checkpoint):
    """Makes each tensor on the device when it is read, so nothing is downloaded."""

    device: torch.device

    @classmethod
    def of(cls, spec: ModelSpec, device: torch.device) -> "RandomCheckpoint":
        return cls(Path(), spec, files={}, eos=frozenset(), fingerprint="random", device=device)

    def read(self, name: str, part: Part = ()) -> Tensor:
        shape = self.spec.tensor_shapes()[name]
        noise = torch.randn(shape, dtype=torch.bfloat16, device=self.device)
        return _as_weight(noise * 0.02)[part]


def random_head(checkpoint: Checkpoint) -> DrafterWeights:
    """Make an EAGLE-3 head of the usual size, whose drafts are almost never accepted."""
    spec = checkpoint.spec
    vocabulary = min(HEAD_VOCABULARY, spec.vocab_size // 2)
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: _as_weight(torch.randn(shape, generator=generator) * 0.2)
        for name, shape in head_shapes(spec, vocabulary, spec.intermediate_size // 4).items()
    }
    tensors["d2t"] = torch.arange(vocabulary)  # offsets, so it drafts the even ids
    return DrafterWeights.of(tensors, checkpoint.fingerprint)


def _as_weight(noise: Tensor) -> Tensor:
    """Centre a norm's weights on 1, and leave a matrix centred on 0."""
    return noise + 1 if noise.ndim == 1 else noise
