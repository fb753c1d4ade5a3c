"""Maps a logged request of any protocol to the body of a chat completion, or of a completion."""

from collections.abc import Callable
from typing import Literal

from serving.api.anthropic import translate as anthropic
from serving.api.anthropic.protocol import MessagesRequest
from serving.api.body import LABELS, BodyT, Json, parse
from serving.api.errors import ApiError
from serving.api.openai.protocol import ChatCompletionRequest, CompletionRequest
from serving.api.responses import translate as responses
from serving.api.responses.protocol import ResponsesRequest

ProtocolName = Literal["chat", "completion", "responses", "messages"]
OnIgnored = Callable[[str, str], None]  # takes a field's name, and why it is left out

PROTOCOL_OF_ROUTE: dict[str, ProtocolName] = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completion",
    "/v1/responses": "responses",
    "/v1/messages": "messages",
}
# These choose the server, or shape only the response. One reply is learned, whatever `n` is.
WITHOUT_EFFECT = LABELS | {
    *("model", "n", "best_of", "stream", "stream_options", "priority", "cache_salt", "echo"),
    *("top_logprobs", "prompt_logprobs", "return_token_ids", "include", "speculation"),
}
# Without one of these it would be another request, so a fault in it is not overlooked.
ESSENTIAL = frozenset(
    {
        *("messages", "prompt", "input", "instructions", "system", "tools", "learn"),
        *("previous_response_id", "conversation", "response_format", "text", "output_config"),
    }
)


class OptedOutError(ApiError):
    def __init__(self) -> None:
        super().__init__('it has "learn": false', "learn")


def to_body(fields: Json, protocol: ProtocolName, on_ignored: OnIgnored) -> Json:
    """Return the body that the endpoint would take for these fields, or raise ApiError."""
    if protocol == "messages":
        _, messages_request = _valid(MessagesRequest, fields, on_ignored)
        fields = anthropic.chat_fields(messages_request)
    elif protocol == "responses":
        _, responses_request = _valid(ResponsesRequest, fields, on_ignored)
        fields = responses.chat_fields(responses_request)
    body_type = CompletionRequest if protocol == "completion" else ChatCompletionRequest
    body, request = _valid(body_type, fields, on_ignored)
    if not request.learn:
        raise OptedOutError
    return body


def _valid(body_type: type[BodyT], fields: Json, on_ignored: OnIgnored) -> tuple[Json, BodyT]:
    """Leave out each field that is unknown or invalid, and return the others, also parsed."""
    known = {*body_type.model_fields, *body_type.UNSUPPORTED}
    body = {}
    for name, value in fields.items():
        if value is None or (name in WITHOUT_EFFECT):
            continue
        if name in known:
            body[name] = value
        else:
            on_ignored(name, "it is not a request's field")
    while True:
        try:
            return body, parse(body_type, body)
        except ApiError as error:
            if error.param is None or error.param in ESSENTIAL or error.param not in body:
                raise
            on_ignored(error.param, str(error).partition(": ")[2])
            del body[error.param]
