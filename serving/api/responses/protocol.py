"""The body of a request to /v1/responses. It also takes the chat completion's sampling fields."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from serving.api.body import Body, FailFastList, Json
from serving.api.openai.protocol import (
    FUNCTIONS_ONLY,
    TEXT_ONLY,
    FunctionName,
    SingleChoiceRequest,
    TokenCount,
    advise,
)

STATELESS = "nothing is stored, so send the whole conversation as `input`"

PartType = Literal["input_text", "output_text", "reasoning_text", "text", "refusal"]
ItemType = Literal["message", "function_call", "function_call_output", "reasoning"]


class ResponsePart(Body):
    type: Annotated[PartType, TEXT_ONLY]
    text: str = ""
    refusal: str = ""


class ResponseItem(Body):
    """One item of the conversation. Its type says which of the fields it has."""

    type: Annotated[ItemType, advise(f"there are no built-in tools, and {STATELESS}")] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: FailFastList[ResponsePart] | str = ""
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: FailFastList[ResponsePart] | str = ""


class ResponseTool(Body):
    type: Annotated[Literal["function"], FUNCTIONS_ONLY]
    name: FunctionName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class ResponseToolChoice(Body):
    """One function, or with `allowed_tools` some of them."""

    type: Annotated[Literal["function", "allowed_tools"], FUNCTIONS_ONLY]
    name: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: FailFastList[ResponseTool] = []


class ResponseTextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    content: Json | None = Field(default=None, alias="schema")
    strict: bool | None = None


class ResponseText(Body):
    format: ResponseTextFormat = ResponseTextFormat(type="text")


class ResponsesRequest(SingleChoiceRequest):
    model_config = ConfigDict(title="Responses")

    UNSUPPORTED = SingleChoiceRequest.UNSUPPORTED | {
        "previous_response_id": STATELESS,
        "conversation": STATELESS,
        "prompt": STATELESS,
        "background": "a response is returned to the request that asked for it",
        "context_management": "the conversation is never compacted",
        "top_logprobs": "use /v1/chat/completions for logprobs",
    }

    input: FailFastList[ResponseItem] | str
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    tools: FailFastList[ResponseTool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | ResponseToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: ResponseText = ResponseText()
    include: FailFastList[str] = []
    truncation: Literal["auto", "disabled"] = "disabled"  # an input that is too long gets a 400
    metadata: Json = {}
    max_tool_calls: int | None = None  # it counts only built-in tools
