"""The supported model families. To add one, write its file in families/ and list it here."""

from serving.models.families.gemma3 import Gemma3Spec
from serving.models.families.gemma4 import Gemma4Spec
from serving.models.families.gpt2 import Gpt2Spec
from serving.models.families.gpt_oss import GptOssSpec
from serving.models.families.granite import GraniteMoeSpec, GraniteSpec
from serving.models.families.llama import LlamaSpec
from serving.models.families.mistral import MistralSpec
from serving.models.families.mixtral import MixtralSpec
from serving.models.families.phi3 import Phi3Spec
from serving.models.families.qwen.qwen2 import Qwen2Spec
from serving.models.families.qwen.qwen3 import Qwen3Spec
from serving.models.families.qwen.qwen3_5 import Qwen35Spec
from serving.models.families.qwen.qwen3_5_moe import Qwen35MoeSpec
from serving.models.families.qwen.qwen3_moe import Qwen3MoeSpec
from serving.models.families.smollm3 import SmolLm3Spec
from serving.models.spec import ModelSpec

FAMILIES: tuple[type[ModelSpec], ...] = (
    LlamaSpec,
    MistralSpec,
    Qwen2Spec,
    Qwen3Spec,
    Qwen3MoeSpec,
    Qwen35Spec,
    Qwen35MoeSpec,
    MixtralSpec,
    GptOssSpec,
    Gemma3Spec,
    Gemma4Spec,
    GraniteSpec,
    GraniteMoeSpec,
    Phi3Spec,
    SmolLm3Spec,
    Gpt2Spec,
)
