"""Mistral: Llama with sliding-window attention."""

from dataclasses import replace
from typing import Any, Self

from serving.models.families.llama import LlamaSpec
from serving.models.hf_config import read_sliding_windows


class MistralSpec(LlamaSpec):
    architecture = "MistralForCausalLM"
    model_type = "mistral"

    @classmethod
    def from_config(cls, config: Any) -> Self:
        return replace(super().from_config(config), windows=read_sliding_windows(config))
