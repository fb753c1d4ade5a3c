"""Sends one request to an OpenAI-compatible server, and times its stream."""

import json
import time
from dataclasses import dataclass
from typing import Any

import httpx

from conf.errors import UserError, redact


class RefusedError(Exception):
    """The server blames the request."""


@dataclass(frozen=True)
class TimedReply:
    text: str
    tokens: int
    first_token_seconds: float
    decode_seconds: float  # from the first token to the last
    decoded: int  # the tokens that came in that time


def connect(url: str) -> httpx.AsyncClient:
    try:
        root = httpx.URL(url.rstrip("/").removesuffix("/v1"))
    except httpx.InvalidURL as error:
        raise UserError(redact(f"{url} is not a URL: {error}")) from None
    return httpx.AsyncClient(
        base_url=root,
        headers={"content-type": "application/json"},
        timeout=httpx.Timeout(None, connect=5),
        # A connection that idles while others are timed may be closed just as it is reused.
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        trust_env=False,
    )


def _check(response: httpx.Response) -> None:
    if response.is_error:
        try:
            reason = response.json()["error"]["message"]
        except (ValueError, LookupError, TypeError):
            reason = response.text[:200]
        if response.status_code in (400, 413):
            raise RefusedError(reason)
        raise UserError(redact(f"{response.url} answered {response.status_code}: {reason}"))


async def send(client: httpx.AsyncClient, route: str, body: dict[str, Any]) -> None:
    _check(await client.post(route, content=json.dumps(body)))


async def stream(client: httpx.AsyncClient, route: str, body: dict[str, Any]) -> TimedReply:
    content = json.dumps({**body, "stream": True, "stream_options": {"include_usage": True}})
    pieces, arrivals, tokens, start = [], [], 0, time.perf_counter()
    async with client.stream("POST", route, content=content) as response:
        if response.is_error:
            await response.aread()
            _check(response)
        async for line in response.aiter_lines():
            if not line.startswith("data:") or line.endswith("[DONE]"):
                continue
            now, chunk = time.perf_counter(), json.loads(line[5:])
            if "error" in chunk:
                raise UserError(redact(f"{response.url} failed: {chunk['error']}"))
            tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
            for choice in chunk["choices"]:
                piece = choice.get("text", choice.get("delta", {}).get("content"))
                if piece or choice.get("finish_reason"):
                    pieces.append(piece or "")
                    arrivals.append(now)
    if not tokens or not arrivals:
        raise UserError(redact(f"{response.url} streamed no tokens, or no count of them"))
    first, last = arrivals[0], arrivals[-1]
    return TimedReply(
        "".join(pieces), tokens, first - start, last - first, (tokens - 1) * (last > first)
    )
