"""The routes that clients use."""

import asyncio
import re
import time
from contextlib import ExitStack

from fastapi import FastAPI, Request
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from serving.api import openapi
from serving.api.admin.metrics import Metrics
from serving.api.admin.routes import Admin
from serving.api.auth import AccessControl
from serving.api.body import Json, parse
from serving.api.engine_client import EngineClient, UnavailableError
from serving.api.errors import ApiError
from serving.api.generation import GenerationResponse
from serving.api.openai.protocol import (
    BODIES,
    ChatCompletionRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeCompletionRequest,
)
from serving.api.openai.replies import Reply
from serving.api.openai.translate import translate
from serving.api.served_model import ServedModel


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.detail, status=error.status_code)
    if isinstance(error, ClientDisconnect):
        return ApiError("the body was cut short")
    if isinstance(error, UnavailableError):
        return ApiError(str(error), status=503)
    return ApiError(f"{type(error).__name__}: {error}", status=500)


def create_app(
    service: EngineClient, model: ServedModel, access: AccessControl, admin: Admin
) -> FastAPI:
    # The interactive docs would load scripts from the internet.
    app = FastAPI(title="draftloop", docs_url=None, redoc_url=None, redirect_slashes=False)
    metrics, started = Metrics(model.name), int(time.time())

    async def refuse(_: Request, failure: Exception) -> Response:
        metrics.observe_error((error := _as_api_error(failure)).status)
        response = error.response()
        response.headers.update(getattr(failure, "headers", None) or {})
        return response

    for kind in (ApiError, HTTPException, ClientDisconnect, UnavailableError, Exception):
        app.add_exception_handler(kind, refuse)

    async def generate(
        request: Request, kind: type[ChatCompletionRequest] | type[CompletionRequest]
    ) -> Response:
        tenant = access.tenant(request)
        with ExitStack() as places:
            places.enter_context(access.queue(1))
            content = await access.body(request)
            body = (
                parse(ChatCompletionRequest, content)
                if kind is ChatCompletionRequest
                else parse(CompletionRequest, content)
            )
            requests = await asyncio.to_thread(translate, body, model, tenant)
            places.enter_context(access.queue(len(requests), besides=1))
            reply, events = Reply(body, model, requests), service.generate(requests)
            return GenerationResponse(body, events, reply, metrics, places.pop_all())

    @app.post(
        "/v1/chat/completions", openapi_extra=openapi.takes(ChatCompletionRequest, keyed=True)
    )
    async def chat(request: Request) -> Response:
        return await generate(request, ChatCompletionRequest)

    @app.post("/v1/completions", openapi_extra=openapi.takes(CompletionRequest, keyed=True))
    async def complete(request: Request) -> Response:
        return await generate(request, CompletionRequest)

    @app.get("/v1/models", openapi_extra=openapi.takes(keyed=True))
    async def models(request: Request) -> Json:
        access.tenant(request)
        about = {"object": "model", "created": started, "owned_by": "draftloop", "root": model.root}
        about["max_model_len"] = model.context
        return {"object": "list", "data": [{"id": name, **about} for name in model.names]}

    @app.get("/v1/models/{name:path}", openapi_extra=openapi.takes(keyed=True))
    async def one_model(request: Request, name: str) -> Json:
        listed = (await models(request))["data"]
        model.check_name(name)
        return next((entry for entry in listed if entry["id"] == name), listed[0])

    @app.post(
        "/tokenize", openapi_extra=openapi.takes(TokenizeCompletionRequest, TokenizeChatRequest)
    )
    async def tokenize(request: Request) -> Json:
        if re.search(rb'(?<!\\)"messages"\s*:', content := await access.body(request)):
            model.check_name((chat := parse(TokenizeChatRequest, content)).model)
            tokens = await asyncio.to_thread(model.encode_chat, chat)
        else:
            model.check_name((text := parse(TokenizeCompletionRequest, content)).model)
            special = text.add_special_tokens
            tokens = await asyncio.to_thread(model.encode, text.prompt, special, "prompt")
        return {"tokens": tokens, "count": len(tokens), "max_model_len": model.context}

    @app.post("/detokenize", openapi_extra=openapi.takes(DetokenizeRequest))
    async def detokenize(request: Request) -> Json:
        body = parse(DetokenizeRequest, await access.body(request))
        model.check_name(body.model)
        model.check_tokens(body.tokens, "tokens")
        return {"prompt": await asyncio.to_thread(model.tokenizer.decode, body.tokens)}

    @app.get("/health")
    async def health() -> Response:
        return (
            ApiError(trouble, status=503).response()
            if (trouble := service.unavailable_reason)
            else Response()
        )

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(metrics.render(await admin.status(1)), media_type=CONTENT_TYPE_LATEST)

    app.include_router(admin.router())
    openapi.describe(app, BODIES)
    return app
