"""The tap's routes. Only those of inference reach the upstream."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from urllib.parse import quote

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    generate_latest,
)
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from serving.api.admin.page_files import PAGE_MEDIA_TYPES
from serving.api.auth import LARGE_BYTES, AccessControl
from serving.api.errors import ApiError
from serving.api.http.failure_log import log_failure
from serving.api.intake.exchange import INTAKE_ROUTE, Exchange
from serving.api.intake.requests import PROTOCOL_OF_ROUTE
from serving.api.tap.learner import LearnerClient
from serving.api.tap.upstream import ProxiedResponse, Upstream, without_own_fields

SCRAPE_SECONDS = 3
ERASE_PREFIX = "/admin/tenants/"


class Tap:
    def __init__(
        self,
        upstream: Upstream,
        learner: LearnerClient,
        access: AccessControl,
        names: Sequence[str],
    ) -> None:
        self._upstream = upstream
        self._learner = learner
        self._access = access
        self._names = names

    def app(self) -> Starlette:
        routes = [
            *(Route(path, self._infer, methods=["POST"]) for path in PROTOCOL_OF_ROUTE),
            Route("/v1/models", self._models),
            Route("/health", self._health),
            Route("/metrics", self._metrics),
            Route("/admin", lambda _: Response(status_code=307, headers={"location": "admin/"})),
            Route("/admin/status", self._status),
            Route("/admin/{rest:path}", self._admin, methods=["GET", "PUT", "DELETE"]),
        ]
        errors = dict.fromkeys([ApiError, HTTPException, ClientDisconnect], _handle_error)
        app = Starlette(routes=routes, exception_handlers=errors)
        app.router.redirect_slashes = False
        return app

    async def _infer(self, request: Request) -> Response:
        tenant = self._access.authenticate(request)
        erasures = self._learner.erasures[tenant.name]
        with ExitStack() as queue_slots:
            queue_slots.enter_context(self._access.admission.admit(tenant, 1))
            content = await self._access.read_body(request)
            if len(content) > LARGE_BYTES:
                passed, may_learn = await asyncio.to_thread(without_own_fields, content)
            else:
                passed, may_learn = without_own_fields(content)

            def learn(response: bytes, encoding: str) -> None:
                route = request.scope["path"]
                exchange = Exchange(
                    route, tenant.name, tenant.learning, encoding, content, response
                )
                self._learner.offer(exchange, erasures)

            on_response = learn if may_learn and tenant.learning != "off" else None
            slots = queue_slots.pop_all()
            return ProxiedResponse(self._upstream, request, passed, on_response, slots)

    async def _models(self, request: Request) -> Response:
        self._access.authenticate(request)
        card = {"object": "model", "created": 0, "owned_by": "draftloop"}
        return JSONResponse({"object": "list", "data": [{"id": n, **card} for n in self._names]})

    async def _health(self, request: Request) -> Response:
        await self._upstream.check()
        return Response()

    async def _metrics(self, request: Request) -> Response:
        """Return the learner's metrics, if it is up, and the tap's own."""
        learners = b""
        with suppress(ApiError):
            response = await self._learner.relay("GET", "/metrics", SCRAPE_SECONDS)
            learners = bytes(response.body) if response.status_code == 200 else b""
        registry = CollectorRegistry()
        exchanges = Counter(
            "draftloop:tap_exchanges",
            "Requests offered to the learner",
            ["outcome"],
            registry=registry,
        )
        for outcome, count in self._learner.counts.items():
            exchanges.labels(outcome).inc(count)
        queued = Gauge("draftloop:tap_queued", "Requests that await the learner", registry=registry)
        queued.set(self._learner.queued)
        is_up = Gauge("draftloop:tap_learner_up", "1 if the learner answers", registry=registry)
        is_up.set(1 if learners else 0)
        return Response(learners + generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    async def _status(self, request: Request) -> Response:
        self._access.check_admin(request)
        response = await self._learner.relay("GET", "/admin/status")
        if response.status_code != 200:
            return response
        status = json.loads(bytes(response.body))
        replies = json.loads(bytes((await self._learner.relay("GET", INTAKE_ROUTE)).body))
        status["tap"] = {**self._learner.counts, "queued": self._learner.queued, "replies": replies}
        keys = self._access.keys
        if keys and keys.required:
            status["parts"]["keys"] = keys.error
        return JSONResponse(status)

    async def _admin(self, request: Request) -> Response:
        rest = request.path_params["rest"]
        if request.method != "GET" or rest not in PAGE_MEDIA_TYPES:
            self._access.check_admin(request)
        if ".." in rest.split("/"):
            raise HTTPException(404)
        path = f"/admin/{quote(rest)}"
        if request.method == "DELETE" and path.startswith(ERASE_PREFIX):
            await self._learner.forget(path.removeprefix(ERASE_PREFIX))
        return await self._learner.relay(request.method, path)


async def _handle_error(request: Request, failure: Exception) -> Response:
    if isinstance(failure, ApiError):
        error = failure
    elif isinstance(failure, HTTPException):
        message = f"a tap passes on only POST requests to {', '.join(PROTOCOL_OF_ROUTE)}"
        error = ApiError(message, status=failure.status_code)
    else:
        error = ApiError("the body was cut short")
    log_failure(request.scope, error)
    return error.response(request.scope["path"])
