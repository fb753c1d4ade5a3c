"""Fetches a model's files from the hub or its cache, without importing transformers."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download

from conf.errors import UserError

SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
WEIGHT_FILES = ["model*.safetensors"]


def snapshot(
    model: str, files: list[str], revision: str | None = None, local_files_only: bool = False
) -> Path:
    """Fetch the files that match these patterns, and return their folder."""
    try:
        if not local_files_only:
            # Take the commit whose files are served. A mirror's listing can name a newer one.
            revision = Path(hf_hub_download(model, "config.json", revision=revision)).parent.name
        found = snapshot_download(
            model,
            revision=revision,
            allow_patterns=files,
            ignore_patterns="*/*",
            local_files_only=local_files_only,
        )
    except Exception as error:  # the hub client raises its transport's errors as well as its own
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"model {model!r} is not a folder, and cannot be fetched from the hub: {reason}"
        ) from None
    return Path(str(found))


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object")
    return content
