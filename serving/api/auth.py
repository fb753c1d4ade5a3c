"""Decides who may call, and reads a request within the limits on its body."""

import asyncio
import ipaddress

from fastapi import Request

from conf.keys import ADMIN, Keyring, Tenant
from conf.schema import ApiConfig
from serving.api.admission import Admission
from serving.api.errors import ApiError

LARGE_BYTES = 1 << 20  # from which `bytes.join` releases the GIL


class AccessControl:
    def __init__(self, config: ApiConfig, keys: Keyring | None) -> None:
        self.keys = keys
        self.strict = config.strict  # unknown fields are refused
        self._config = config
        self.admission = Admission(config.max_queue)

    def authenticate(self, request: Request) -> Tenant:
        """Return the tenant whose key the request has, or the default one if none is needed."""
        if not (self.keys and self.keys.required):
            return Tenant()
        owner = _key_owner(self.keys, request)
        if owner == ADMIN:
            raise ApiError("the admin key is for /admin only", status=403)
        return owner

    def check_admin(self, request: Request) -> None:
        """Require the admin key. A server with no keys at all lets in any client on loopback."""
        if self.keys and self.keys.has_admin:
            if _key_owner(self.keys, request) != ADMIN:
                raise ApiError("/admin needs the admin key", status=403)
        elif (self.keys and self.keys.required) or not _is_local(request):
            raise ApiError("/admin is closed until api.admin_key is set", status=403)

    async def read_body(self, request: Request) -> bytes:
        """Read a request's body, within the limits on its size and on the time that it takes."""
        max_bytes = self._config.max_body_mb * 2**20
        seconds = self._config.client_seconds
        too_large = ApiError(f"the body is over {self._config.max_body_mb:g} MiB", status=413)
        if float(request.headers.get("content-length", 0)) > max_bytes:
            raise too_large
        chunks, size = [], 0
        try:
            async with asyncio.timeout(seconds):
                async for chunk in request.stream():
                    chunks.append(chunk)
                    size += len(chunk)
                    if size > max_bytes:
                        raise too_large
        except TimeoutError:
            raise ApiError(f"the body did not arrive in {seconds:g} s", status=408) from None
        return await asyncio.to_thread(b"".join, chunks) if size > LARGE_BYTES else b"".join(chunks)


def _key_owner(keys: Keyring, request: Request) -> Tenant:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    anthropic_key = request.headers.get("x-api-key", "")
    for given in (key if scheme.lower() == "bearer" else "", anthropic_key):
        if given and (owner := keys.owner(given.strip())):
            return owner
    message = (
        "the key is wrong" if key or anthropic_key else "send a key, as `Authorization: Bearer KEY`"
    )
    raise ApiError(message, status=401, code="invalid_api_key")


def _is_local(request: Request) -> bool:
    if request.client is None:  # on a Unix socket, which only a tap's learner has
        return "x-forwarded-for" not in request.headers
    try:
        address = ipaddress.ip_address(request.client.host)
    except ValueError:  # a proxy's X-Forwarded-For may hold anything
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
