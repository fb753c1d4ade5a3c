"""Sends one request to an OpenAI-compatible server, and times its stream."""

import json
import time
from dataclasses import dataclass
from typing import Any

import httpx

from conf.errors import UserError, redact
from conf.schema import server_root


class RefusedError(Exception):
    """The server refused a request as invalid."""


@dataclass(frozen=True)
class TimedReply:
    text: str
    tokens: int
    first_token_seconds: float
    decode_seconds: float  # from the first token to the last
    decoded: int  # the tokens that came in that time


def connect(url: str) -> httpx.AsyncClient:
    """Make a client for the server at `url`, which may end in /v1."""
    try:
        root = httpx.URL(server_root(url))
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


async def send(client: httpx.AsyncClient, route: str, body: dict[str, Any]) -> None:
    """Send a request, wait for its reply, and discard that."""
    response = await client.post(route, content=json.dumps(body))
    if response.is_error:
        raise _error_of(response)


async def stream(client: httpx.AsyncClient, route: str, body: dict[str, Any]) -> TimedReply:
    """Send a request as a stream, and time its chunks."""
    content = json.dumps({**body, "stream": True, "stream_options": {"include_usage": True}})
    pieces = []
    arrivals = []
    tokens = 0
    start = time.perf_counter()
    async with client.stream("POST", route, content=content) as response:
        if response.is_error:
            await response.aread()
            raise _error_of(response)
        async for line in response.aiter_lines():
            if not line.startswith("data:") or line.endswith("[DONE]"):
                continue
            now = time.perf_counter()
            chunk = json.loads(line.removeprefix("data:"))
            if "error" in chunk:
                raise UserError(redact(f"{response.url} failed: {chunk['error']}"))
            if usage := chunk.get("usage"):
                tokens = usage.get("completion_tokens", tokens)
            for choice in chunk["choices"]:
                delta = choice.get("delta", {})
                calls = [call.get("function", {}) for call in delta.get("tool_calls") or []]
                piece = choice.get("text", delta.get("content")) or "".join(
                    (call.get("name") or "") + (call.get("arguments") or "") for call in calls
                )
                if piece or choice.get("finish_reason"):
                    pieces.append(piece or "")
                    arrivals.append(now)
    if not tokens or not arrivals:
        raise UserError(redact(f"{response.url} streamed no tokens, or no count of them"))
    first, last = arrivals[0], arrivals[-1]
    return TimedReply(
        text="".join(pieces),
        tokens=tokens,
        first_token_seconds=first - start,
        decode_seconds=last - first,
        decoded=tokens - 1 if last > first else 0,
    )


def _error_of(response: httpx.Response) -> Exception:
    try:
        reason = response.json()["error"]["message"]
    except (ValueError, LookupError, TypeError):
        reason = response.text[:200]
    if response.status_code in (400, 413):
        return RefusedError(reason)
    return UserError(redact(f"{response.url} answered {response.status_code}: {reason}"))
