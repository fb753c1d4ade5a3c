"""The supported model families. To add one, write its file in families/ and list it here."""

from serving.models.families.gpt2 import Gpt2Spec
from serving.models.families.llama import LlamaSpec
from serving.models.families.mistral import MistralSpec
from serving.models.families.qwen2 import Qwen2Spec
from serving.models.families.qwen3 import Qwen3Spec
from serving.models.spec import ModelSpec

FAMILIES: tuple[type[ModelSpec], ...] = (
    LlamaSpec,
    MistralSpec,
    Qwen2Spec,
    Qwen3Spec,
    Gpt2Spec,
)
