"""A stream on Redis Streams."""

import re
import time
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

import redis

from conf.documents import read_text
from conf.errors import UserError, redact

CERTIFICATE = r"(?s)-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----"
# MAXLEN counts entries, so the bytes are counted in a second key, in the same atomic step.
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
# XDEL only flags an entry, and its bytes would be in every dump. So the others are copied.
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
    """With the certificate that it names written into it, for nodes that lack the file."""
    base, _, query = url.partition("?")
    options = dict(parse_qsl(query))
    if not (file := options.pop("ssl_ca_certs", None)):
        return url
    certificates = re.findall(CERTIFICATE, read_text(Path(file), "redis.url"))
    if not certificates:
        raise UserError(f"redis.url: {file} holds no certificate in PEM form")
    options["ssl_ca_data"] = "\n".join(certificates)
    return f"{base}?{urlencode(options)}"


def check_reachable(url: str) -> None:
    try:
        with connect(url) as client:
            client.ping()
    except (redis.RedisError, ValueError) as error:
        raise UserError(redact(f"cannot use redis.url: {error}")) from None


def compact(url: str) -> None:
    """Rewrites a server's log of commands, which holds all that was ever added."""

    def settle() -> dict[str, Any]:
        while (state := client.info("persistence"))["aof_rewrite_in_progress"]:
            time.sleep(0.05)
        return state

    with connect(url) as client:
        settle()
        client.bgrewriteaof()
        if settle()["aof_last_bgrewrite_status"] != "ok":
            raise OSError("the private Redis could not rewrite its file")


class RedisStream:
    def __init__(self, url: str, name: str, max_bytes: int) -> None:
        self._client, self._max_bytes = connect(url), max_bytes
        self._keys = [f"draftloop:{name}", f"draftloop:{name}:bytes"]
        self._append = self._client.register_script(APPEND)

    def append(self, payload: bytes) -> None:
        self._append(keys=self._keys, args=[payload, self._max_bytes])

    def read(self, after: str | None, limit: int) -> list[tuple[str, bytes]]:
        entries = self._client.xrange(self._keys[0], f"({after}" if after else "-", "+", limit)
        return [(cursor.decode(), fields[b"data"]) for cursor, fields in entries]

    def newest(self, limit: int) -> list[bytes]:
        return [fields[b"data"] for _, fields in self._client.xrevrange(self._keys[0], count=limit)]

    def trim(self, cursor: str) -> None:
        self._client.eval(TRIM, 2, *self._keys, cursor)

    def purge(self, mark: bytes) -> None:
        self._client.eval(PURGE, 2, *self._keys, mark)

    def size(self) -> tuple[int, int]:
        entries, held = self._client.pipeline().xlen(self._keys[0]).get(self._keys[1]).execute()
        return entries, int(held or 0)
