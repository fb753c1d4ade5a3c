"""Qwen2: Llama with biases on queries, keys and values, and optional sliding windows.

Any projection may have a bias, so this differs from Mistral only in name.
"""

from serving.models.families.mistral import MistralSpec


class Qwen2Spec(MistralSpec):
    architecture = "Qwen2ForCausalLM"
    model_type = "qwen2"
