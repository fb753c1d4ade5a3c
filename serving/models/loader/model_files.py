"""The files of a transformers folder."""

import json
from pathlib import Path
from typing import Any

from conf.errors import UserError

SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
WEIGHT_FILES = ["model*.safetensors"]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object")
    return content
