"""Atomic file writes, and JSON documents that carry the version of their format."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from conf.errors import UserError
from datastore.records import check_format


class DamagedFileError(UserError):
    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(path, reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.args[0]} is damaged ({self.reason}); restore it or move it away"


def write_atomically(path: Path, content: bytes | Iterable[bytes], *, durable: bool = True) -> None:
    """Replace a file, so that a crash leaves its old content or its new, and never a part.

    Without `durable`, a power cut may still lose the content.
    """
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_document(path: Path, version: int, content: dict[str, Any]) -> None:
    """Write a JSON object atomically, with `version` under the key "format"."""
    write_atomically(path, _json_pieces({"format": version, **content}, depth=2))


def _json_pieces(value: object, depth: int) -> Iterator[bytes]:
    """Encode objects entry by entry to this depth, since `json.dumps` holds the GIL throughout."""
    if not (depth and isinstance(value, dict)):
        yield json.dumps(value).encode()
        return
    yield b"{"
    for number, (key, item) in enumerate(value.items()):
        yield f"{', ' if number else ''}{json.dumps(str(key))}: ".encode()
        yield from _json_pieces(item, depth - 1)
    yield b"}"


def read_document(path: Path, version: int) -> dict[str, Any] | None:
    """Read what `write_document` wrote, or return None if there is no such file.

    Raise DamagedFileError, or UserError if it cannot be opened or has another version.
    """
    try:
        content = json.loads(path.read_bytes())
        found = content.pop("format")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedFileError(path, str(error)) from None
    check_format(found, version, str(path))
    return content
