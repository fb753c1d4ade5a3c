"""The files of a transformers folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conf.errors import UserError

SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
WEIGHT_FILES = ["model*.safetensors"]
ROPE_KEYS = ("rope_parameters", "rope_scaling")  # the same, in transformers 5 and 4


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object")
    return content


def overridden(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `hf_overrides` to a config. As in vLLM, YaRN's factor lengthens the context."""
    if isinstance(config.get("text_config"), dict):
        text = overridden(config["text_config"], overrides.get("text_config", overrides))
        return config | {"text_config": text}
    config = dict(config)
    for key, value in overrides.items():
        if key not in ROPE_KEYS or not isinstance(value, dict):
            config[key] = value
            continue
        own_key = next((each for each in ROPE_KEYS if config.get(each)), key)
        config[own_key] = rope = (config.get(own_key) or {}) | value
        factor, original = rope.get("factor"), rope.get("original_max_position_embeddings")
        if isinstance(factor, int | float) and isinstance(original, int):
            longest = overrides.get("max_position_embeddings", int(factor * original))
            config["max_position_embeddings"] = longest
    return config
