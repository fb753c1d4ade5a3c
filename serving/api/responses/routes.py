"""The route of the Responses API."""

from fastapi import APIRouter, Request
from fastapi.responses import Response

from conf.keys import Tenant
from serving.api.body import parse
from serving.api.errors import renaming_fields
from serving.api.generation import Generation, GenerationHandler
from serving.api.openai.choice import Choice
from serving.api.openai.protocol import TranslatedRequest
from serving.api.openai.translate import translate
from serving.api.openapi import takes
from serving.api.responses.protocol import ResponsesRequest
from serving.api.responses.replies import ResponseWriter
from serving.api.responses.translate import FIELD_NAMES, chat_fields
from serving.api.served_model import ServedModel


def prepare_response(body: ResponsesRequest, model: ServedModel, tenant: Tenant) -> Generation:
    with renaming_fields(FIELD_NAMES):
        chat = parse(TranslatedRequest, chat_fields(body))
        (request,) = translate(chat, model, tenant)
    writer = ResponseWriter(body, Choice(chat, model, request), body.model or model.name)
    return Generation([request], writer)


def responses_router(handler: GenerationHandler) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/responses", openapi_extra=takes(ResponsesRequest, keyed=True))
    async def responses(request: Request) -> Response:
        return await handler.handle(request, ResponsesRequest, prepare_response)

    return router
