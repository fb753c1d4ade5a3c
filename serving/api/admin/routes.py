"""The routes that operators use."""

import re
from importlib import resources

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from conf.keys import TENANT_NAME
from serving.api import openapi
from serving.api.admin.timeline import Timeline
from serving.api.auth import AccessControl
from serving.api.body import Json
from serving.api.engine_client import EngineClient
from serving.api.errors import ApiError

ERASURE_SECONDS = 60
PAGE = {"": "text/html", "status.js": "text/javascript", "status.css": "text/css"}
POLICY = "default-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'"


class Admin:
    def __init__(self, service: EngineClient, model: str, access: AccessControl) -> None:
        self._service, self._model, self._access = service, model, access
        self.timeline = Timeline(service)

    async def status(self, seconds: float) -> Json:
        status, keys = await self._service.status(seconds), self._access.keys
        if keys and keys.required:
            status["parts"]["keys"] = keys.error
        return {"model": self._model, **status}

    def router(self) -> APIRouter:
        router, keyed = APIRouter(prefix="/admin"), openapi.takes(keyed=True)

        @router.get("/status", openapi_extra=keyed)
        async def status(request: Request) -> Response:
            self._access.check_admin(request)
            return JSONResponse(await self.status(5))

        @router.get("/timeline", openapi_extra=keyed)
        async def timeline(request: Request) -> Response:
            self._access.check_admin(request)
            return JSONResponse(self.timeline.points())

        @router.delete("/tenants/{name}", openapi_extra=keyed)
        async def erase(request: Request, name: str) -> Response:
            self._access.check_admin(request)
            if not re.fullmatch(TENANT_NAME, name):
                raise ApiError("this is not a tenant's name", "name")
            done = await self._service.erase(name, ERASURE_SECONDS)
            return JSONResponse({"tenant": name, "erased": done}, 200 if done else 202)

        @router.get("", include_in_schema=False)
        async def add_slash() -> Response:
            return Response(status_code=307, headers={"location": "admin/"})

        @router.get("/{file:path}", include_in_schema=False)
        async def page(file: str) -> Response:
            """It holds no data, so it needs no key: it asks for one."""
            if file not in PAGE:
                raise ApiError("Not Found", status=404)
            content = (
                resources.files("serving.api.admin") / "page" / (file or "index.html")
            ).read_bytes()
            return Response(content, 200, {"content-security-policy": POLICY}, PAGE[file])

        return router
