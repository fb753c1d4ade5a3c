"""Reads JSON records from a log: lines or one array, in UTF-8 or UTF-16, gzipped or not."""

import codecs
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from conf.errors import UserError

CHUNK = 1 << 16
MAX_RECORD_CHARACTERS = 16 << 20
UNDECODABLE = re.compile("[\udc80-\udcff]")
SPREAD = re.compile(r"\s*(\[\s*\{|\{\s*\n)")  # an array of objects, or objects over several lines

Record = tuple[str, Any]  # where it is, and its value or the ValueError that reading it gave


def records(path: Path) -> Iterator[Record]:
    with _opened(path) as file:
        chunks = _decoded(file, path, follow=False)
        opening = next(chunks, "")
        text = chain([opening], chunks)
        yield from _values(text) if SPREAD.match(opening) else filter(None, _lines(text))


def check_followable(path: Path) -> None:
    with _opened(path) as file:
        if isinstance(file, gzip.GzipFile) or SPREAD.match(next(_decoded(file, path, False), "")):
            raise UserError(
                f"follow=true needs a log of JSON lines that is not gzipped, not {path}"
            )


def growing(path: Path) -> Iterator[Record | None]:
    """Gives None while there is nothing new, and ends only when the log is rotated or emptied.
    A line counts once it is complete."""
    with _opened(path) as file:
        yield from _lines(_decoded(file, path, follow=True))


@contextmanager
def _opened(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {error}") from None


def _decoded(file: io.BufferedReader | gzip.GzipFile, path: Path, follow: bool) -> Iterator[str]:
    """Chunks of text, with every line ending as LF. An empty one means "nothing yet"."""
    decoder = None
    while (data := file.read(CHUNK)) or (follow and not _replaced(file, path)):
        if data and decoder is None:
            make = codecs.getincrementaldecoder(json.detect_encoding(data[:4]))
            decoder = io.IncrementalNewlineDecoder(make("surrogateescape"), translate=True)
        yield decoder.decode(data) if decoder else ""


def _replaced(file: io.BufferedReader | gzip.GzipFile, path: Path) -> bool:
    try:
        now, held = path.stat(), os.fstat(file.fileno())
    except FileNotFoundError:  # in the middle of a rotation
        return False
    # Its writer may still use the old file, until the new one has something in it.
    return held.st_size < file.tell() or (not os.path.samestat(now, held) and now.st_size > 0)


def _lines(chunks: Iterable[str]) -> Iterator[Record | None]:
    number, rest = 1, ""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split("\n") if "\n" in chunk else [rest + chunk]
        rest = rest[: MAX_RECORD_CHARACTERS + 1]
        for line in lines:
            yield from _line(number, line)
            number += 1
        if not chunk:
            yield None
    yield from _line(number, rest)


def _line(number: int, line: str) -> Iterator[Record]:
    if len(line) > MAX_RECORD_CHARACTERS:
        yield f"line {number}", ValueError("too long")
    elif line := line.strip().lstrip("\ufeff"):  # joined files keep their byte-order marks
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            record = ValueError(f"not JSON ({getattr(error, 'msg', 'too deep')})")
        yield f"line {number}", ValueError("not UTF-8") if UNDECODABLE.search(line) else record


def _values(chunks: Iterator[str]) -> Iterator[Record]:
    """After a broken entry, reading goes on at the next line that opens one at the same indent."""
    decoder, buffer, at, line, ended = json.JSONDecoder(), "", 0, 1, False
    gap = re.compile(r"[][,\s\ufeff]*")
    while True:
        start = gap.match(buffer, at).end()  # type: ignore[union-attr]
        where = f"line {line + buffer.count(chr(10), at, start)}"
        try:
            record, end = decoder.raw_decode(buffer, start)
            yield (
                where,
                ValueError("not UTF-8") if UNDECODABLE.search(buffer, start, end) else record,
            )
        except (ValueError, RecursionError):
            if not ended and len(buffer) - at < MAX_RECORD_CHARACTERS:
                buffer, at, wanted = buffer[at:], 0, 2 * (len(buffer) - at)
                while len(buffer) <= wanted and not ended:
                    buffer += (chunk := next(chunks, None)) or ""
                    ended = chunk is None
                continue
            if start == len(buffer):
                return
            indent = buffer[at:start].rpartition("\n")[2].strip("[,")
            if (end := buffer.find(f"\n{indent}{{", start)) < 0:
                yield f"everything from {where}", ValueError("not JSON")
                return
            yield where, ValueError("not JSON")
        line, at = line + buffer.count("\n", at, end), end
