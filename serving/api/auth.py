"""Who may call, and how much may be asked at once."""

import asyncio
import ipaddress
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import Request

from conf.keys import ADMIN, Keyring, Tenant
from conf.schema import ApiConfig
from serving.api.errors import ApiError


class AccessControl:
    def __init__(self, config: ApiConfig, keys: Keyring | None) -> None:
        self._config, self.keys, self._open = config, keys, 0

    def tenant(self, request: Request) -> Tenant:
        if not (self.keys and self.keys.required):
            return Tenant()
        if (owner := self._owner(self.keys, request)) == ADMIN:
            raise ApiError("the admin key is for /admin only", status=403)
        return owner

    def check_admin(self, request: Request) -> None:
        if self.keys and self.keys.has_admin:
            if self._owner(self.keys, request) != ADMIN:
                raise ApiError("/admin needs the admin key", status=403)
        elif (self.keys and self.keys.required) or not _is_local(request):
            raise ApiError("/admin is closed until api.admin_key is set", status=403)

    @contextmanager
    def queue(self, choices: int, besides: int = 0) -> Iterator[None]:
        """Holds places for a request's choices, `besides` of which it holds already."""
        if choices > (most := self._config.max_queue):
            raise ApiError(f"n: {choices} choices are more than api.max_queue={most}", "n")
        if self._open + choices - besides > most:
            message = f"the server is at its limit of {most} open requests; try again shortly"
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        self._open += choices - besides
        try:
            yield
        finally:
            self._open -= choices - besides

    async def body(self, request: Request) -> bytes:
        body, most = bytearray(), self._config.max_body_mb * 2**20
        too_large = ApiError(f"the body is over {self._config.max_body_mb:g} MiB", status=413)
        if float(request.headers.get("content-length", 0)) > most:
            raise too_large
        try:
            async with asyncio.timeout(seconds := self._config.client_seconds):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > most:
                        raise too_large
        except TimeoutError:
            raise ApiError(f"the body did not arrive in {seconds:g} s", status=408) from None
        return bytes(body)

    def _owner(self, keys: Keyring, request: Request) -> Tenant:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and (owner := keys.owner(key.strip())):
            return owner
        message = "the key is wrong" if key else "send a key, as `Authorization: Bearer KEY`"
        raise ApiError(message, status=401, code="invalid_api_key")


def _is_local(request: Request) -> bool:
    try:
        address = ipaddress.ip_address(request.client.host if request.client else "")
    except ValueError:  # a proxy's X-Forwarded-For may hold anything
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
