"""Passes one request to the upstream server, and its response back as it arrives."""

import asyncio
import json
import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack

import aiohttp
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from yarl import URL

from conf.errors import UserError, redact
from conf.schema import server_root
from serving.api.errors import ApiError
from serving.api.http.disconnect import until_disconnect

log = logging.getLogger(__name__)

OWN_FIELDS = ("learn", "speculation")
KEY_HEADERS = frozenset({"authorization", "x-api-key"})
# These are about one connection, or are set anew for the next.
HOP_HEADERS = frozenset(
    {
        *("connection", "keep-alive", "proxy-connection", "proxy-authorization", "te", "trailer"),
        *("transfer-encoding", "upgrade", "expect", "host"),
    }
)
CONNECT_SECONDS = 5
# Servers close an idle connection after 5 s, and a request that is sent just then would be lost.
KEEP_ALIVE_SECONDS = 2
MAX_KEPT_BYTES = 16 << 20  # of a response; a longer one is passed on, and not learned from

OnResponse = Callable[[bytes, str], None]  # takes a whole successful body, and its encoding


def upstream_url(text: str) -> URL:
    """Return the server's root, given with or without /v1."""
    try:
        url = URL(server_root(text))
    except ValueError as error:
        raise UserError(redact(f"upstream={text} is not a URL: {error}")) from None
    if not url.host or url.query_string or url.user:
        raise UserError("upstream needs a host, and no query or user; its key is api.upstream_key")
    return url


def without_own_fields(content: bytes) -> tuple[bytes, bool]:
    """Return the body to pass on, and whether it allows learning.

    Unless it has a field of ours, that is the same bytes. The upstream judges a broken one.
    """
    if not any(f'"{name}"'.encode() in content for name in OWN_FIELDS):
        return content, True
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError):
        return content, False
    if not isinstance(fields, dict) or fields.keys().isdisjoint(OWN_FIELDS):
        return content, True
    kept = {name: value for name, value in fields.items() if name not in OWN_FIELDS}
    return json.dumps(kept).encode(), fields.get("learn") is not False


class Upstream:
    def __init__(self, url: URL, key: str | None, *, strip_keys: bool) -> None:
        """With `strip_keys`, clients' keys are the tap's own, and go no further."""
        self.url = url
        self._key = key
        self._dropped = HOP_HEADERS | {"content-length"}
        if strip_keys or key:
            self._dropped |= KEY_HEADERS
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
        )

    async def send(self, request: Request, content: bytes) -> aiohttp.ClientResponse:
        headers = [(name, v) for name, v in request.headers.items() if name not in self._dropped]
        if self._key:
            headers.append(("authorization", f"Bearer {self._key}"))
        query = request.scope["query_string"].decode("latin-1")
        url = URL(f"{str(self.url).rstrip('/')}{request.scope['path']}?{query}", encoded=True)
        return await self.session.post(url, data=content, headers=headers, allow_redirects=False)

    async def check(self) -> None:
        """Raise a 503 unless the server takes connections."""
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                _, writer = await asyncio.open_connection(self.url.host, self.url.port)
        except OSError as error:
            raise ApiError(_unreachable(error), status=503) from None
        writer.close()


class ProxiedResponse(Response):
    """The upstream's status, headers and bytes. A client that hangs up ends its request there."""

    def __init__(
        self,
        upstream: Upstream,
        request: Request,
        content: bytes,
        on_response: OnResponse | None,
        queue_slots: ExitStack,
    ) -> None:
        super().__init__()
        self._upstream = upstream
        self._request = request
        self._content = content
        self._on_response = on_response
        self._queue_slots = queue_slots

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._queue_slots:
            await until_disconnect(self._relay(scope, receive, send), receive)

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._upstream.send(self._request, self._content)
        except (aiohttp.ClientError, OSError, ValueError) as failure:
            error = ApiError(_unreachable(failure), status=502)
            log.warning("A request to %s got 502: %s", scope["path"], error)
            await error.response(scope["path"])(scope, receive, send)
            return
        kept = bytearray()
        try:
            headers = _end_to_end(response.raw_headers)
            await send(
                {"type": "http.response.start", "status": response.status, "headers": headers}
            )
            async for chunk in response.content.iter_any():
                if self._on_response and len(kept) <= MAX_KEPT_BYTES:
                    kept += chunk
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})
        except aiohttp.ClientError:  # the response stays unfinished, so the client sees the cut too
            log.warning("The upstream broke off its response to %s", scope["path"])
            kept.clear()
        finally:
            response.release()  # which closes the connection, unless the response has ended
            # Clients hang up at a stream's last event, so what they have had is learned from.
            if self._on_response and response.status == 200 and 0 < len(kept) <= MAX_KEPT_BYTES:
                self._on_response(bytes(kept), response.headers.get("content-encoding", "identity"))


def _end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    lowered = ((name.lower(), value) for name, value in headers)
    return [(name, value) for name, value in lowered if name.decode("latin-1") not in HOP_HEADERS]


def _unreachable(error: Exception) -> str:
    """Name the cause, without the upstream's address, which is not a client's to know."""
    cause = getattr(error, "os_error", error)
    return f"the upstream server does not answer ({type(cause).__name__})"
