"""Reads the defaults of a request's sampling that the operator has asked for."""

import json
from pathlib import Path
from typing import Any

from conf.errors import UserError
from conf.schema import ApiConfig
from serving.api.body import parse
from serving.api.errors import ApiError
from serving.api.openai.protocol import CompletionRequest
from serving.models.loader.checkpoint import Checkpoint
from serving.models.loader.model_files import read_json

FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
FILE = "generation_config.json"


def sampling_defaults(config: ApiConfig, checkpoint: Checkpoint) -> dict[str, float]:
    """Return defaults by a request's field. They are checked as a request's own would be."""
    stored = {}
    if config.generation_config not in ("auto", "vllm"):
        stored = read_json(Path(config.generation_config).expanduser() / FILE)
    elif config.generation_config == "auto" and (checkpoint.folder / FILE).exists():
        stored = read_json(checkpoint.folder / FILE)
    given = json_object("api.sampling_defaults", config.sampling_defaults)
    if unknown := given.keys() - FIELDS:
        raise UserError(
            f"api.sampling_defaults cannot set {min(unknown)}, only {', '.join(FIELDS)}"
        )
    merged = (stored | given).items()
    defaults = {name: value for name, value in merged if name in FIELDS and value is not None}
    try:
        checked = parse(CompletionRequest, json.dumps({"prompt": "?", **defaults}).encode())
    except ApiError as error:
        raise UserError(f"a default for sampling is not valid: {error}") from None
    return {name: getattr(checked, name) for name in defaults}


def json_object(key: str, text: str | None) -> dict[str, Any]:
    """Read a config key whose value is JSON."""
    try:
        content = json.loads(text or "{}")
    except ValueError as error:
        raise UserError(f"{key} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{key} takes a JSON object")
    return content
