"""The routes that operators use."""

import re
from importlib import resources

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from conf.keys import TENANT_NAME
from serving.api import openapi
from serving.api.admin.metrics import Metrics
from serving.api.admin.page_files import PAGE_MEDIA_TYPES
from serving.api.admin.shared_state import LocalState, SharedState
from serving.api.auth import AccessControl
from serving.api.engine_client import EngineClient
from serving.api.errors import ApiError
from serving.core.status import DrafterAction, ServerStatus

STATUS_SECONDS = 5
ERASURE_SECONDS = 60  # after which the answer is 202, and the erasure goes on
CONTENT_SECURITY_POLICY = (
    "default-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'"
)


class Admin:
    """The status, the timeline, pins and rollbacks, erasure and the status page, under /admin."""

    def __init__(
        self,
        client: EngineClient,
        model: str,
        access: AccessControl,
        shared: SharedState | None = None,
    ) -> None:
        self.shared = shared or LocalState(client, access.admission)
        self.metrics = Metrics(model)
        self._client = client
        self._model = model
        self._access = access

    async def status(self, seconds: float) -> ServerStatus:
        """Return the client's status, with the two entries that only the HTTP layer knows."""
        status = await self._client.status(seconds)
        status["model"] = self._model
        keys = self._access.keys
        if keys and keys.required:
            status["parts"]["keys"] = keys.error
        return status

    async def _change_drafter(
        self, request: Request, action: DrafterAction, version: str
    ) -> Response:
        self._access.check_admin(request)
        if not re.fullmatch(r"[0-9]{1,9}", version):
            raise ApiError("this is not a version's number", "version")
        if refusal := await self._client.change_drafter(action, int(version)):
            raise ApiError(refusal, "version", status=409)
        return JSONResponse({"version": int(version), "action": action})

    def router(self) -> APIRouter:
        router = APIRouter(prefix="/admin")
        keyed = openapi.takes(keyed=True)

        @router.get("/status", openapi_extra=keyed)
        async def status(request: Request) -> Response:
            self._access.check_admin(request)
            return JSONResponse(await self.status(STATUS_SECONDS))

        @router.get("/timeline", openapi_extra=keyed)
        async def timeline(request: Request) -> Response:
            self._access.check_admin(request)
            return JSONResponse(await self.shared.timeline())

        @router.delete("/tenants/{name}", openapi_extra=keyed)
        async def erase(request: Request, name: str) -> Response:
            self._access.check_admin(request)
            if not re.fullmatch(TENANT_NAME, name):
                raise ApiError("this is not a tenant's name", "name")
            erased = await self._client.erase(name, ERASURE_SECONDS)
            return JSONResponse({"tenant": name, "erased": erased}, 200 if erased else 202)

        # A page on another site can send neither PUT nor DELETE, even to a server without keys.
        @router.put("/drafters/{version}/pin", openapi_extra=keyed)
        async def pin(request: Request, version: str) -> Response:
            return await self._change_drafter(request, "pin", version)

        @router.delete("/drafters/{version}/pin", openapi_extra=keyed)
        async def unpin(request: Request, version: str) -> Response:
            return await self._change_drafter(request, "unpin", version)

        @router.delete("/drafters/{version}/champion", openapi_extra=keyed)
        async def roll_back(request: Request, version: str) -> Response:
            return await self._change_drafter(request, "rollback", version)

        @router.get("", include_in_schema=False)
        async def add_slash() -> Response:
            return Response(status_code=307, headers={"location": "admin/"})

        @router.get("/{file:path}", include_in_schema=False)
        async def page(file: str) -> Response:
            """Serve the status page. It holds no data, so it needs no key: it asks for one."""
            if file not in PAGE_MEDIA_TYPES:
                raise ApiError("Not Found", status=404)
            path = resources.files("serving.api.admin") / "page" / (file or "index.html")
            return Response(
                path.read_bytes(),
                headers={"content-security-policy": CONTENT_SECURITY_POLICY},
                media_type=PAGE_MEDIA_TYPES[file],
            )

        return router
