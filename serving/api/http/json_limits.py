"""Refuses a JSON body with too many parts, by counting bytes, before anything is parsed."""

from serving.api.errors import ApiError

MAX_CONTAINERS = 1 << 15  # objects and arrays
MAX_STRINGS = 1 << 18  # keys too
MAX_VALUES = 1 << 20  # of any kind, such as token ids
CHUNK_BYTES = 1 << 17  # so that no one call holds the GIL for long


def check_size(content: bytes) -> None:
    if len(content) <= MAX_CONTAINERS:
        return
    containers = quotes = commas = 0
    dangling = b""  # a backslash at the end of a chunk
    for start in range(0, len(content), CHUNK_BYTES):
        chunk = dangling + content[start : start + CHUNK_BYTES]
        chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
        dangling = b"\\" if chunk.endswith(b"\\") else b""
        pieces = chunk.split(b'"')
        outside_strings = b"".join(pieces[quotes % 2 :: 2])
        quotes += len(pieces) - 1
        containers += outside_strings.count(b"{") + outside_strings.count(b"[")
        commas += outside_strings.count(b",")
        for found, limit, what in (
            (containers, MAX_CONTAINERS, "objects and arrays"),
            (quotes // 2, MAX_STRINGS, "strings"),
            (commas, MAX_VALUES, "values"),
        ):
            if found > limit:
                raise ApiError(f"the body has over {limit} {what}", status=413)
