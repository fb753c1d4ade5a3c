"""Reads requests from a log: JSON lines or one JSON array, in UTF-8 or UTF-16, gzipped or not."""

import gzip
import io
import json
import logging
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from conf.errors import UserError

log = logging.getLogger(__name__)

# Logs hold all sorts of keys. These decide what the model writes.
KEPT = ("messages", "prompt", "max_tokens", "max_completion_tokens", "temperature", "top_p", "stop")
DEFAULT_MAX_TOKENS = 256
MAX_RECORD_CHARACTERS = 16 << 20
SKIPS_NAMED = 10
UNDECODABLE = re.compile("[\udc80-\udcff]")

Skip = Callable[[str, object], None]  # takes where a request was, and why it is left out


@dataclass(frozen=True)
class Logged:
    where: str  # such as "line 7"
    body: dict[str, Any]

    @property
    def route(self) -> str:
        return "/v1/chat/completions" if "messages" in self.body else "/v1/completions"


class Traffic:
    """Reads the file afresh each time, so memory does not grow with it."""

    def __init__(self, key: str, name: str | None, limit: int | None) -> None:
        if name is None:
            raise UserError(f"{key}=FILE is needed: a log with one JSON request on each line")
        self.path, self._limit = Path(name).expanduser().resolve(), limit
        self.skipped = 0
        if not self.path.is_file():
            raise UserError(f"{key}: {name} is not a file")
        self.count = sum(1 for _ in islice(self._read(report=True), limit))
        if not self.count:
            raise UserError(f"{key}: {name} holds no usable request")

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Logged]:
        return islice(self._read(report=False), self.count)

    def skip(self, where: str, reason: object) -> None:
        self.skipped += 1
        if self.skipped <= SKIPS_NAMED:
            log.warning("Skipped %s of %s: %s", where, self.path.name, reason)

    def _read(self, report: bool) -> Iterator[Logged]:
        try:
            with _open(self.path) as text:
                for where, record in _records(text):
                    try:
                        yield Logged(where, _request(record))
                    except ValueError as reason:
                        if report:
                            self.skip(where, reason)
        except (OSError, EOFError, UnicodeError, zlib.error) as error:
            raise UserError(f"cannot read {self.path}: {error}") from None


def _open(path: Path) -> TextIO:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    raw = gzip.GzipFile(path) if zipped else path.open("rb")
    encoding = json.detect_encoding(raw.peek(4)[:4])
    return io.TextIOWrapper(raw, encoding, errors="surrogateescape")


def _records(text: TextIO) -> Iterator[tuple[str, Any]]:
    """Each record, or the ValueError that reading it gave."""
    opening = text.read(4096)
    text.seek(0)
    # An array of objects, or objects printed over several lines.
    if re.match(r"\s*(\[\s*\{|\{\s*\n)", opening):
        yield from _values(text)
        return
    for number, line in enumerate(text, 1):
        if line := line.strip().lstrip("\ufeff"):  # joined files keep their byte-order marks
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                record = ValueError(f"not JSON ({getattr(error, 'msg', 'too deep')})")
            yield f"line {number}", ValueError("not UTF-8") if UNDECODABLE.search(line) else record


def _values(text: TextIO) -> Iterator[tuple[str, Any]]:
    decoder, buffer, line = json.JSONDecoder(), "", 1
    while True:
        start = len(buffer) - len(buffer.lstrip("[], \t\n"))
        try:
            record, end = decoder.raw_decode(buffer, start)
        except (ValueError, RecursionError):
            if len(buffer) < MAX_RECORD_CHARACTERS and (more := text.read(max(len(buffer), 8192))):
                buffer += more
                continue
            if start < len(buffer):
                line += buffer.count("\n", 0, start)
                yield f"everything from line {line}", ValueError("not JSON")
            return
        where = line + buffer.count("\n", 0, start)
        undecodable = UNDECODABLE.search(buffer, start, end)
        yield f"line {where}", ValueError("not UTF-8") if undecodable else record
        line += buffer.count("\n", 0, end)
        buffer = buffer[end:]


def _request(record: Any) -> dict[str, Any]:
    if isinstance(record, ValueError):
        raise record
    if isinstance(record, dict) and isinstance(record.get("body"), dict):  # OpenAI's batch format
        record = record["body"]
    if not isinstance(record, dict):
        raise ValueError("not a JSON object")
    body = {key: record[key] for key in KEPT if record.get(key) is not None}
    if isinstance(body.get("messages"), list):
        body.pop("prompt", None)
        messages = body["messages"] = [_message(message) for message in body["messages"]]
        # Drafters learn what the served model writes, so a logged answer is written again.
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
    if not body.get("messages") and not body.get("prompt"):
        raise ValueError("it has no messages and no prompt")
    limit = body.pop("max_completion_tokens", body.get("max_tokens", DEFAULT_MAX_TOKENS))
    if not (whole := re.fullmatch(r"(\d+)(\.0*)?", str(limit).strip())):
        raise ValueError("max_tokens is not a whole number")
    return body | {"max_tokens": int(whole[1])}


def _message(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError("a message has no role")
    kept = {key: message[key] for key in ("content", "name") if key in message}
    return {"role": message["role"].strip().lower(), **kept}
