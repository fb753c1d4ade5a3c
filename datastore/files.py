"""Atomic file writes, and JSON documents that carry the version of their format."""

import json
import os
from pathlib import Path
from typing import Any

from conf.errors import UserError
from datastore.records import check_format


def write_atomically(path: Path, content: bytes, *, durable: bool = True) -> None:
    """Replace a file, so that a crash leaves its old content or its new, and never a part.

    Without `durable`, a power cut may still lose the content.
    """
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_document(path: Path, version: int, content: dict[str, Any]) -> None:
    """Write a JSON object atomically, with `version` under the key "format"."""
    write_atomically(path, json.dumps({"format": version, **content}).encode())


def read_document(path: Path, version: int) -> dict[str, Any] | None:
    """Read what `write_document` wrote, or return None if there is no such file.

    Raise UserError if the file is damaged or has another version.
    """
    try:
        content = json.loads(path.read_bytes())
        found = content.pop("format")
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error}); restore it or move it away") from None
    check_format(found, version, str(path))
    return content
