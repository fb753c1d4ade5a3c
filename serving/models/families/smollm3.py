"""SmolLM3: Llama with some layers that have no position embedding (NoPE)."""

from dataclasses import dataclass, replace
from typing import Any, Self

from serving.layers.rotary import RotaryEmbedding
from serving.models.families.llama import LlamaSpec
from serving.models.hf_config import read_sliding_windows


@dataclass(frozen=True)
class SmolLm3Spec(LlamaSpec):
    architecture = "SmolLM3ForCausalLM"
    model_type = "smollm3"

    uses_rope: tuple[int, ...] = ()  # for each layer

    @classmethod
    def from_config(cls, config: Any) -> Self:
        spec = replace(super().from_config(config), uses_rope=tuple(config.no_rope_layers))
        if config.use_sliding_window:
            return replace(spec, windows=read_sliding_windows(config))
        return spec

    def rotary_of(self, index: int) -> RotaryEmbedding:
        return self.rotary if self.uses_rope[index] else RotaryEmbedding.identity(self.head_dim)
