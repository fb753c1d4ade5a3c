"""A `Stream` on Redis Streams, and the connection to the server."""

import re
import time
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

import redis

from conf.documents import read_text
from conf.errors import UserError, redact
from datastore.traces.stream import Stream, StreamEntry, StreamSize

CERTIFICATE = r"(?s)-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----"
# MAXLEN counts entries, so the bytes are counted in a second key, in the same atomic step. A
# shared server may evict either key.
RECOUNT = """
if redis.call('EXISTS', KEYS[1], KEYS[2]) == 1 then
    local held = 0
    for _, entry in ipairs(redis.call('XRANGE', KEYS[1], '-', '+')) do
        held = held + #entry[2][2]
    end
    redis.call('SET', KEYS[2], held)
end
"""
APPEND = """
redis.call('XADD', KEYS[1], '*', 'data', ARGV[1])
local held = redis.call('INCRBY', KEYS[2], #ARGV[1])
while held > tonumber(ARGV[2]) do
    local oldest = redis.call('XRANGE', KEYS[1], '-', '+', 'COUNT', 1)[1]
    if not oldest then
        return redis.call('SET', KEYS[2], 0)
    end
    redis.call('XDEL', KEYS[1], oldest[1])
    held = redis.call('DECRBY', KEYS[2], #oldest[2][2])
end
"""
TRIM = """
for _, entry in ipairs(redis.call('XRANGE', KEYS[1], '-', ARGV[1])) do
    redis.call('XDEL', KEYS[1], entry[1])
    redis.call('DECRBY', KEYS[2], #entry[2][2])
end
"""
# XDEL only flags an entry, whose bytes would stay in every dump. So the stream is rebuilt.
PURGE = """
local entries, held = redis.call('XRANGE', KEYS[1], '-', '+'), 0
redis.call('DEL', KEYS[1])
for _, entry in ipairs(entries) do
    if not string.find(entry[2][2], ARGV[1], 1, true) then
        redis.call('XADD', KEYS[1], entry[1], 'data', entry[2][2])
        held = held + #entry[2][2]
    end
end
return held > 0 and redis.call('SET', KEYS[2], held) or redis.call('DEL', KEYS[2])
"""


def connect(url: str) -> Any:
    return redis.Redis.from_url(url, socket_connect_timeout=3, socket_timeout=5)


def inline_certificates(url: str) -> str:
    """Replace a URL's certificate file with its content, for nodes that lack the file."""
    base, _, query = url.partition("?")
    options = dict(parse_qsl(query))
    file = options.pop("ssl_ca_certs", None)
    if not file:
        return url
    certificates = re.findall(CERTIFICATE, read_text(Path(file), "redis.url"))
    if not certificates:
        raise UserError(f"redis.url: {file} holds no certificate in PEM form")
    options["ssl_ca_data"] = "\n".join(certificates)
    return f"{base}?{urlencode(options)}"


class UnsupportedRedisError(UserError):
    """The server answers, and could never hold the streams."""


def check_reachable(url: str) -> None:
    """Raise UserError unless the server answers, and has what the streams need."""
    try:
        with connect(url) as client:
            client.ping()
            _check_supported(client)
    except (redis.RedisError, ValueError) as error:
        raise UserError(redact(f"cannot use redis.url: {error}")) from None


def _check_supported(client: Any) -> None:
    """Read as the streams do: with a script over two keys, and from after a cursor."""
    script = "return redis.call('XRANGE', KEYS[1], '(0-0', '+')"
    try:
        client.eval(script, 2, "draftloop:probe", "draftloop:probe:bytes")
    except redis.ResponseError as error:
        raise UnsupportedRedisError(
            "redis.url must be Redis 6.2 or later, or Valkey, with scripts allowed and not in"
            f" cluster mode; this server answers: {error}"
        ) from None


def compact(url: str) -> None:
    """Rewrite a server's append-only file, which otherwise holds all that was ever added."""
    with connect(url) as client:
        _wait_for_rewrite(client)
        client.bgrewriteaof()
        if _wait_for_rewrite(client)["aof_last_bgrewrite_status"] != "ok":
            raise OSError("the private Redis could not rewrite its file")


def _wait_for_rewrite(client: Any) -> dict[str, Any]:
    """Wait until no rewrite is under way, and return the server's persistence status."""
    while True:
        status = client.info("persistence")
        if not status["aof_rewrite_in_progress"]:
            return status
        time.sleep(0.05)


class RedisStream(Stream):
    def __init__(self, url: str, name: str, max_bytes: int) -> None:
        self._client = connect(url)
        self._max_bytes = max_bytes
        self._key = f"draftloop:{name}"
        self._bytes_key = f"draftloop:{name}:bytes"
        self._append = self._client.register_script(RECOUNT + APPEND)

    def append(self, payload: bytes) -> None:
        self._append(keys=[self._key, self._bytes_key], args=[payload, self._max_bytes])

    def read(self, after: str | None, limit: int) -> list[StreamEntry]:
        start = f"({after}" if after else "-"  # the bracket leaves `after` itself out
        entries = self._client.xrange(self._key, start, "+", limit)
        return [StreamEntry(cursor.decode(), fields[b"data"]) for cursor, fields in entries]

    def newest(self, limit: int) -> list[bytes]:
        return [fields[b"data"] for _, fields in self._client.xrevrange(self._key, count=limit)]

    def trim(self, cursor: str) -> None:
        self._client.eval(RECOUNT + TRIM, 2, self._key, self._bytes_key, cursor)

    def purge(self, marker: bytes) -> None:
        self._client.eval(PURGE, 2, self._key, self._bytes_key, marker)

    def check_writable(self) -> None:
        self._client.set(f"{self._key}:probe", 1, px=1)

    def size(self) -> StreamSize:
        entries, held = self._client.pipeline().xlen(self._key).get(self._bytes_key).execute()
        return StreamSize(entries, int(held or 0))
