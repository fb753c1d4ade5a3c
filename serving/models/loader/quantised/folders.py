"""Chooses the reader of a quantised safetensors folder, from its `quantization_config`."""

from collections.abc import Callable

from conf.errors import UserError
from serving.models.loader.quantised.awq import AwqScheme
from serving.models.loader.quantised.compressed import CompressedTensorsScheme
from serving.models.loader.quantised.fp8 import Fp8Scheme
from serving.models.loader.quantised.gptq import GptqScheme
from serving.models.loader.quantised.scheme import Scheme
from serving.models.loader.quantised.settings import Settings

__all__ = ["Scheme", "read_scheme"]

METHODS: dict[str, Callable[[Settings], Scheme]] = {
    "compressed-tensors": CompressedTensorsScheme.from_settings,
    "awq": AwqScheme.from_settings,
    "gptq": GptqScheme.from_settings,
    "fp8": Fp8Scheme.from_settings,
}


def read_scheme(quantization_config: object) -> Scheme:
    """Check a config's `quantization_config`, and return the reader of its weights."""
    settings = Settings(quantization_config, "quantization_config")
    method = settings.get("quant_method", str, "an unnamed method")
    if method.lower() not in METHODS:
        raise UserError(
            f"checkpoints quantised by {method} are not supported; use GGUF, {', '.join(METHODS)}"
        )
    return METHODS[method.lower()](settings)
