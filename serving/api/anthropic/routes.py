"""The routes of the Messages API."""

import asyncio

from fastapi import APIRouter, Request
from fastapi.responses import Response

from conf.keys import Tenant
from serving.api.anthropic.protocol import MessagesRequest
from serving.api.anthropic.replies import MessageWriter
from serving.api.anthropic.translate import FIELD_NAMES, chat_fields
from serving.api.body import Json, parse
from serving.api.errors import renaming_fields
from serving.api.generation import Generation, GenerationHandler
from serving.api.openai.choice import Choice
from serving.api.openai.prompts import encode_chat
from serving.api.openai.protocol import TranslatedRequest
from serving.api.openai.translate import translate
from serving.api.openapi import takes
from serving.api.served_model import ServedModel


def prepare_message(body: MessagesRequest, model: ServedModel, tenant: Tenant) -> Generation:
    with renaming_fields(FIELD_NAMES):
        chat = parse(TranslatedRequest, chat_fields(body))
        (request,) = translate(chat, model, tenant)
    writer = MessageWriter(Choice(chat, model, request), body.model or model.name)
    return Generation([request], writer)


def _count_tokens(content: bytes, model: ServedModel, strict: bool) -> int:
    body = parse(MessagesRequest, content, strict=strict)
    model.check_name(body.model)
    with renaming_fields(FIELD_NAMES):
        return len(encode_chat(parse(TranslatedRequest, chat_fields(body)), model))


def anthropic_router(handler: GenerationHandler) -> APIRouter:
    router = APIRouter()
    access = handler.access

    @router.post("/v1/messages", openapi_extra=takes(MessagesRequest, keyed=True))
    async def messages(request: Request) -> Response:
        return await handler.handle(request, MessagesRequest, prepare_message)

    @router.post("/v1/messages/count_tokens", openapi_extra=takes(MessagesRequest, keyed=True))
    async def count_tokens(request: Request) -> Json:
        access.authenticate(request)
        content = await access.read_body(request)
        count = await asyncio.to_thread(_count_tokens, content, handler.model, access.strict)
        return {"input_tokens": count}

    return router
