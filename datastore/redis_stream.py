"""A stream on Redis Streams."""

from typing import Any

import redis

from conf.errors import UserError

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


def connect(url: str) -> Any:
    return redis.Redis.from_url(url, socket_connect_timeout=3, socket_timeout=5)


def check_reachable(url: str) -> None:
    try:
        with connect(url) as client:
            client.ping()
    except (redis.RedisError, ValueError) as error:  # not the URL itself: it may hold a password
        raise UserError(f"cannot use redis.url: {error}") from None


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

    def size(self) -> tuple[int, int]:
        entries, held = self._client.pipeline().xlen(self._keys[0]).get(self._keys[1]).execute()
        return entries, int(held or 0)
