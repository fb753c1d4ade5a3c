"""Builds the FastAPI app from each protocol's routes, the admin's, and the error handlers."""

from fastapi import FastAPI, Request
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from serving.api import openapi
from serving.api.admin.routes import Admin
from serving.api.anthropic.protocol import MessagesRequest
from serving.api.anthropic.routes import anthropic_router
from serving.api.auth import AccessControl
from serving.api.engine_client import EngineClient, UnavailableError
from serving.api.errors import ApiError
from serving.api.generation import GenerationHandler
from serving.api.http.failure_log import log_failure
from serving.api.openai.protocol import BODIES
from serving.api.openai.routes import openai_router
from serving.api.responses.protocol import STATELESS, ResponsesRequest
from serving.api.responses.routes import responses_router
from serving.api.served_model import ServedModel

SCRAPE_SECONDS = 1  # how long /metrics waits for each part of the status
ONLY_GENERATES = (
    "this server only generates text, with no embeddings, scores, audio, images or files, at"
    " /v1/chat/completions, /v1/completions, /v1/responses and /v1/messages"
)


def create_app(
    engine: EngineClient, model: ServedModel, access: AccessControl, admin: Admin
) -> FastAPI:
    # The interactive docs would load scripts from the internet.
    app = FastAPI(title="draftloop", docs_url=None, redoc_url=None, redirect_slashes=False)
    metrics = admin.metrics

    async def handle_error(request: Request, failure: Exception) -> Response:
        error = _as_api_error(failure, request.scope["path"])
        metrics.observe_error(error.status)
        log_failure(request.scope, error)
        response = error.response(request.scope["path"])
        if isinstance(failure, HTTPException):
            response.headers.update(failure.headers or {})
        return response

    # Starlette raises an error again after the handler for Exception, so that it is logged.
    for error_type in (ApiError, HTTPException, ClientDisconnect, UnavailableError, Exception):
        app.add_exception_handler(error_type, handle_error)

    handler = GenerationHandler(engine, model, access, metrics, admin.shared)
    for router in (openai_router, responses_router, anthropic_router):
        app.include_router(router(handler))

    @app.get("/health")
    async def health() -> Response:
        reason = engine.unavailable_reason
        return ApiError(reason, status=503).response() if reason else Response()

    @app.get("/metrics")
    async def prometheus() -> Response:
        status = await admin.status(SCRAPE_SECONDS)
        of_requests = await admin.shared.request_metrics(metrics)
        return Response(metrics.render(status, of_requests), media_type=CONTENT_TYPE_LATEST)

    app.include_router(admin.router())
    openapi.add_components(app, [*BODIES, ResponsesRequest, MessagesRequest])
    return app


def _as_api_error(error: Exception, path: str) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException) and error.status_code == 404:
        reason = STATELESS if path.startswith("/v1/responses/") else ONLY_GENERATES
        return ApiError(f"there is no route {path[:100]}: {reason}", status=404)
    if isinstance(error, HTTPException):
        return ApiError(error.detail, status=error.status_code)
    if isinstance(error, ClientDisconnect):
        return ApiError("the body was cut short")
    if isinstance(error, UnavailableError):
        return ApiError(str(error), status=503)
    return ApiError(f"{type(error).__name__}: {error}", status=500)
