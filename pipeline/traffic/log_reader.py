"""Reads a log's records: JSON lines, a JSON array, CSV or Parquet.

Text may be UTF-8 or UTF-16, and gzipped.
"""

import codecs
import csv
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
from typing import Any, NamedTuple

from conf.errors import UserError
from pipeline.traffic.unwrapping import REQUEST_KEYS, TEXT_KEYS

CHUNK_BYTES = 1 << 16
MAX_RECORD_CHARACTERS = 16 << 20
GZIP_MAGIC = b"\x1f\x8b"
PARQUET_MAGIC = b"PAR1"
PARQUET_BATCH_ROWS = 256
CSV_DELIMITERS = ",;\t|"
UNDECODABLE = re.compile("[\udc80-\udcff]")  # what `surrogateescape` leaves for a bad byte
# The start of an array of objects, or of an object that is spread over several lines.
NOT_JSON_LINES = re.compile(r"\s*(\[\s*\{|\{\s*\n)")
BETWEEN_VALUES = re.compile(r"[][,\s\ufeff]*")

LogFile = io.BufferedReader | gzip.GzipFile


class Record(NamedTuple):
    where: str  # such as "line 7"
    value: Any = None
    error: str | None = None  # why there is no value


def read_records(path: Path) -> Iterator[Record]:
    with _open(path) as file:
        if file.peek(4).startswith(PARQUET_MAGIC):
            yield from _read_parquet(file, path)
            return
        if _is_csv(path):
            yield from _read_csv(file, path)
            return
        chunks = _text_chunks(file, path, follow=False)
        first = next(chunks, "")
        text = chain([first], chunks)
        if NOT_JSON_LINES.match(first):
            yield from _parse_values(text)
        else:
            yield from (record for record in _parse_lines(text) if record is not None)


def follow_records(path: Path) -> Iterator[Record | None]:
    """Yield each line's record once the line is complete, and None while there is nothing new.

    It ends only when the log is rotated or emptied.
    """
    with _open(path) as file:
        yield from _parse_lines(_text_chunks(file, path, follow=True))


def check_followable(path: Path) -> None:
    with _open(path) as file:
        is_table = _is_csv(path) or file.peek(4).startswith(PARQUET_MAGIC)
        chunks = _text_chunks(file, path, follow=False)
        if is_table or isinstance(file, gzip.GzipFile) or NOT_JSON_LINES.match(next(chunks, "")):
            message = f"follow=true needs a log of JSON lines that is not gzipped, not {path}"
            raise UserError(message)


@contextmanager
def _open(path: Path) -> Iterator[LogFile]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(GZIP_MAGIC) else file
    except (OSError, EOFError, UnicodeError, zlib.error, csv.Error) as error:
        raise UserError(f"cannot read {path}: {error}") from None


def _is_csv(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".csv", ".tsv"))


def _read_csv(file: LogFile, path: Path) -> Iterator[Record]:
    """Yield each row under the header's names, without its empty cells."""
    encoding = json.detect_encoding(file.peek(4)[:4])
    text = io.TextIOWrapper(file, encoding, "surrogateescape", newline="")
    # The header is the first line with a column that holds a request. Others may be a title.
    lines = enumerate(text, 1)
    skipped, header = next(((n, line) for n, line in lines if _is_header(line)), (0, ""))
    if not header:
        raise UserError(f"{path} has no header with a column such as messages, request or prompt")
    delimiter = max(CSV_DELIMITERS, key=header.count)
    names = [_column_name(name) for name in next(csv.reader([header], delimiter=delimiter))]
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    rows = csv.reader(text, delimiter=delimiter)
    line = skipped + 1
    for row in rows:
        where, line = f"line {line}", skipped + rows.line_num + 1
        if any(row[len(names) :]):
            yield Record(where, error=f"it has more than the header's {len(names)} cells")
        elif any(map(UNDECODABLE.search, row)):
            yield Record(where, error="not UTF-8")
        elif any(cell.strip() for cell in row):
            cells = zip(names, row, strict=False)
            yield Record(where, {name: cell for name, cell in cells if name and cell.strip()})


def _column_name(cell: str) -> str:
    """Spell a header's cell as a field, so that "Max Tokens" is `max_tokens`."""
    return "_".join(cell.replace('"', "").lower().split())


def _is_header(line: str) -> bool:
    names = map(_column_name, re.split(f"[{CSV_DELIMITERS}]", line))
    return any(name in (*TEXT_KEYS, *REQUEST_KEYS) for name in names)


def _read_parquet(file: LogFile, path: Path) -> Iterator[Record]:
    import pyarrow.parquet  # slow to import, and seldom needed

    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(PARQUET_BATCH_ROWS)
        rows = chain.from_iterable(each.to_pylist(maps_as_pydicts="lossy") for each in batches)
        for number, row in enumerate(rows, 1):
            yield Record(f"row {number}", _without_nulls(row))
    except pyarrow.ArrowException as error:
        raise UserError(f"cannot read {path}: {error}") from None


def _without_nulls(value: Any) -> Any:
    """Drop the fields that an object has only because others in its column do."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _text_chunks(file: LogFile, path: Path, *, follow: bool) -> Iterator[str]:
    """Yield the file's text, with every line ending as LF. An empty chunk means "nothing yet"."""
    decoder = None
    while True:
        data = file.read(CHUNK_BYTES)
        if not data and (not follow or _was_rotated(file, path)):
            return
        if data and decoder is None:
            make_decoder = codecs.getincrementaldecoder(json.detect_encoding(data[:4]))
            decoder = io.IncrementalNewlineDecoder(make_decoder("surrogateescape"), translate=True)
        yield decoder.decode(data) if decoder else ""


def _was_rotated(file: LogFile, path: Path) -> bool:
    """Return whether the open file has been truncated, or `path` now names another in use."""
    try:
        named = path.stat()
    except FileNotFoundError:  # in the middle of a rotation
        return False
    opened = os.fstat(file.fileno())
    if opened.st_size < file.tell():
        return True
    # The log's writer may still use the old file, until the new one has something in it.
    return not os.path.samestat(named, opened) and named.st_size > 0


def _parse_lines(chunks: Iterable[str]) -> Iterator[Record | None]:
    """Yield a record for each line that is not blank, and None for each empty chunk."""
    number = 1
    partial_line = ""
    for chunk in chunks:
        partial_line += chunk
        if "\n" in chunk:
            *lines, partial_line = partial_line.split("\n")
            for line in lines:
                if record := _parse_line(number, line):
                    yield record
                number += 1
        partial_line = partial_line[
            : MAX_RECORD_CHARACTERS + 1
        ]  # enough to see that it is too long
        if not chunk:
            yield None
    if record := _parse_line(number, partial_line):
        yield record


def _parse_line(number: int, line: str) -> Record | None:
    where = f"line {number}"
    if len(line) > MAX_RECORD_CHARACTERS:
        return Record(where, error="too long")
    line = line.strip().lstrip("\ufeff")  # files that were joined keep their byte-order marks
    if not line:
        return None
    if UNDECODABLE.search(line):
        return Record(where, error="not UTF-8")
    try:
        return Record(where, json.loads(line))
    except (ValueError, RecursionError) as error:
        return Record(where, error=f"not JSON ({getattr(error, 'msg', 'too deep')})")


def _parse_values(chunks: Iterator[str]) -> Iterator[Record]:
    """Yield the entries of an array, or a series of objects, without holding them all.

    After a broken entry, reading goes on at the next line that opens one at the same indent.
    """
    decoder = json.JSONDecoder()
    buffer = ""
    position = 0  # in the buffer, after the last entry
    line = 1  # of that position
    at_end = False
    while True:
        gap = BETWEEN_VALUES.match(buffer, position)
        assert gap is not None  # it matches the empty string
        start = gap.end()
        start_line = line + gap[0].count("\n")
        where = f"line {start_line}"
        try:
            value, end = decoder.raw_decode(buffer, start)
        except (ValueError, RecursionError):
            if not at_end and len(buffer) - position < MAX_RECORD_CHARACTERS:
                buffer, at_end = _read_more(buffer[position:], chunks)
                position = 0
                continue
            if start == len(buffer):
                return
            indent = gap[0].rpartition("\n")[2].strip("[,")
            end = buffer.find("\n" + indent + "{", start)
            if end < 0:
                yield Record(f"everything from {where}", error="not JSON")
                return
            yield Record(where, error="not JSON")
        else:
            if UNDECODABLE.search(buffer, start, end):
                yield Record(where, error="not UTF-8")
            else:
                yield Record(where, value)
        line += buffer.count("\n", position, end)
        position = end


def _read_more(buffer: str, chunks: Iterator[str]) -> tuple[str, bool]:
    """Return the buffer at over twice its length, and whether the file ended before that.

    Doubling keeps the repeated attempts to parse a long entry linear in its length.
    """
    target = 2 * len(buffer)
    for chunk in chunks:
        buffer += chunk
        if len(buffer) > target:
            return buffer, False
    return buffer, True
