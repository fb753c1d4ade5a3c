"""The routes."""

import asyncio
import time
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from serving.api.errors import ApiError
from serving.api.generation import GenerationResponse
from serving.api.metrics import Metrics
from serving.api.ports import Service, UnavailableError
from serving.api.replies import Reply
from serving.api.schemas import B, Chat, Completion, Detokenize, Tokenize, parse
from serving.api.translate import ServedModel, translate

MAX_BODY_BYTES = 16 << 20


async def _read(request: Request, kind: type[B]) -> B:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise ApiError(f"the body is over {MAX_BODY_BYTES >> 20} MiB", status=413)
    return parse(kind, bytes(body))


async def _as_openai_error(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.detail, status=error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = ApiError("the body was cut short")
    elif not isinstance(error, ApiError):
        error = ApiError(str(error), status=503 if isinstance(error, UnavailableError) else 500)
    return JSONResponse(error.body(), error.status)


def create_app(service: Service, model: ServedModel) -> FastAPI:
    app = FastAPI(openapi_url=None)  # the interactive docs would load scripts from the internet
    metrics, started = Metrics(model.name), int(time.time())
    for kind in (ApiError, HTTPException, ClientDisconnect, UnavailableError, Exception):
        app.add_exception_handler(kind, _as_openai_error)

    async def generate(body: Chat | Completion) -> Response:
        requests = await asyncio.to_thread(translate, body, model)
        reply = Reply(body, model, requests)
        return GenerationResponse(body, service.generate(requests), reply, metrics)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generate(await _read(request, Chat))

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await generate(await _read(request, Completion))

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        entry = {"id": model.name, "object": "model", "created": started, "owned_by": "draftloop"}
        return {
            "object": "list",
            "data": [{**entry, "root": model.name, "max_model_len": model.context}],
        }

    @app.post("/tokenize")
    async def tokenize(request: Request) -> dict[str, Any]:
        body = await _read(request, Tokenize)
        model.check_name(body.model)
        tokens = await asyncio.to_thread(
            model.encode, body.prompt, body.add_special_tokens, "prompt"
        )
        return {"tokens": tokens, "count": len(tokens), "max_model_len": model.context}

    @app.post("/detokenize")
    async def detokenize(request: Request) -> dict[str, Any]:
        body = await _read(request, Detokenize)
        model.check_name(body.model)
        model.check_tokens(body.tokens, "tokens")
        return {"prompt": await asyncio.to_thread(model.vocabulary.decode, body.tokens)}

    @app.get("/health")
    async def health() -> Response:
        if not service.healthy:
            raise UnavailableError("the engine is not running")
        return Response()

    @app.get("/metrics")
    async def prometheus() -> Response:
        trainer = await service.trainer_status(seconds=1)
        text = metrics.render({**await service.engine_status(), "trainer": trainer})
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @app.get("/admin/status")
    async def status() -> Response:
        return JSONResponse({"model": model.name, **await service.status()})

    return app
