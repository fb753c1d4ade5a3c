"""OpenAI's routes, and vLLM's /tokenize and /detokenize.

The OpenAPI document makes its operation ids from the names of these functions.
"""

import asyncio
import re
import time
from datetime import UTC, datetime

from fastapi import APIRouter, Request
from fastapi.responses import Response

from conf.keys import Tenant
from serving.api.body import Json, parse
from serving.api.generation import Generation, GenerationHandler
from serving.api.openai.prompts import encode_chat
from serving.api.openai.protocol import (
    ChatCompletionRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeCompletionRequest,
)
from serving.api.openai.replies import ChatCompletionWriter, CompletionWriter
from serving.api.openai.translate import translate
from serving.api.openapi import takes
from serving.api.served_model import ServedModel

MESSAGES_KEY = re.compile(
    rb'"messages"(?<!\\"messages")\s*:'
)  # a literal first is found far sooner


def prepare_chat(body: ChatCompletionRequest, model: ServedModel, tenant: Tenant) -> Generation:
    requests = translate(body, model, tenant)
    return Generation(requests, ChatCompletionWriter(body, model, requests))


def prepare_completion(body: CompletionRequest, model: ServedModel, tenant: Tenant) -> Generation:
    requests = translate(body, model, tenant)
    return Generation(requests, CompletionWriter(body, model, requests))


def _tokenize(content: bytes, model: ServedModel, strict: bool) -> list[int]:
    if MESSAGES_KEY.search(content):
        conversation = parse(TokenizeChatRequest, content, strict=strict)
        model.check_name(conversation.model)
        return encode_chat(conversation, model)
    body = parse(TokenizeCompletionRequest, content, strict=strict)
    model.check_name(body.model)
    return model.encode(body.prompt, "prompt", add_special_tokens=body.add_special_tokens)


def _detokenize(content: bytes, model: ServedModel, strict: bool) -> str:
    body = parse(DetokenizeRequest, content, strict=strict)
    model.check_name(body.model)
    model.check_tokens(body.tokens, "tokens")
    return model.tokenizer.decode(body.tokens)


def openai_router(handler: GenerationHandler) -> APIRouter:
    router = APIRouter()
    model, access = handler.model, handler.access
    started = int(time.time())

    def model_card(name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "draftloop",
            "root": model.root,
            "max_model_len": model.context,
            # Anthropic's client reads the same route.
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(started, UTC).isoformat(),
        }

    @router.post("/v1/chat/completions", openapi_extra=takes(ChatCompletionRequest, keyed=True))
    async def chat(request: Request) -> Response:
        return await handler.handle(request, ChatCompletionRequest, prepare_chat)

    @router.post("/v1/completions", openapi_extra=takes(CompletionRequest, keyed=True))
    async def complete(request: Request) -> Response:
        return await handler.handle(request, CompletionRequest, prepare_completion)

    @router.get("/v1/models", openapi_extra=takes(keyed=True))
    async def models(request: Request) -> Json:
        access.authenticate(request)
        names = dict.fromkeys([*model.names, *model.loras])
        return {"object": "list", "data": [model_card(name) for name in names], "has_more": False}

    @router.get("/v1/models/{name:path}", openapi_extra=takes(keyed=True))
    async def one_model(request: Request, name: str) -> Json:
        access.authenticate(request)
        model.check_name(name)
        return model_card(name if name in model.names else model.listed_name(name))

    @router.post("/tokenize", openapi_extra=takes(TokenizeCompletionRequest, TokenizeChatRequest))
    async def tokenize(request: Request) -> Json:
        content = await access.read_body(request)
        tokens = await asyncio.to_thread(_tokenize, content, model, access.strict)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": model.context}

    @router.post("/detokenize", openapi_extra=takes(DetokenizeRequest))
    async def detokenize(request: Request) -> Json:
        content = await access.read_body(request)
        return {"prompt": await asyncio.to_thread(_detokenize, content, model, access.strict)}

    return router
