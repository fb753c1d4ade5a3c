"""Request bodies. A field that is not here, or that we cannot honour, is refused by name.

The OpenAPI document publishes each class under its `title`, or else its name, so keep those.
"""

from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from serving.api.body import MAX_ENTRIES, Body, EchoedBody, FailFastList, Json, limit_entries

MAX_CHOICES = 128

TokenId = Annotated[int, Field(ge=0, strict=True)]
TokenCount = Annotated[int, Field(ge=1, strict=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
StopString = Annotated[str, Field(min_length=1, max_length=256)]
NumLogprobs = Annotated[int, Field(ge=0, le=20, strict=True)]
LogitBias = dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]]
FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
GuidedChoices = Annotated[FailFastList[str], Field(min_length=1)]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    content: Json = Field({}, alias="schema")
    strict: bool = False


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Body):
    json_schema: Json | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: GuidedChoices | None = None


class GenerationRequest(Body):
    """The fields that completions and chat completions share."""

    model: str | None = None
    max_tokens: TokenCount | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: Annotated[LogitBias, BeforeValidator(limit_entries)] = {}
    stop: Annotated[FailFastList[StopString], Field(max_length=16)] | StopString = []
    stop_token_ids: Annotated[FailFastList[TokenId], Field(max_length=MAX_ENTRIES)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: int = Field(0, ge=0)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: GuidedChoices | None = None
    cache_salt: str = Field("", max_length=1024)
    speculation: bool = True  # false decodes this request plainly
    learn: bool = True  # false keeps it out of the traces and the indexes
    user: str | None = None  # the caller's own label, with no effect on the reply
    # Some clients always send these, so they are accepted at the values that change nothing.
    skip_special_tokens: Literal[True] = True
    use_beam_search: Literal[False] = False
    length_penalty: float = Field(1.0, ge=1, le=1)
    priority: Literal[0] = 0


class TextPart(Body):
    type: Literal["text"]
    text: str


Content = FailFastList[TextPart] | str


def text_of(content: Content | None) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text for part in content or [])


class CalledFunction(EchoedBody):
    name: str
    arguments: str
    parsed_arguments: Any = None  # the openai client's own copy of them


class ToolCall(EchoedBody):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int = 0


class Message(EchoedBody):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    tool_calls: FailFastList[ToolCall] = []
    tool_call_id: str | None = None
    parsed: Any = None  # the openai client's own copy of the content

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only the assistant makes tool_calls")
        if self.content is None and not self.tool_calls:
            raise ValueError("it has no content")
        return self


class Function(Body):
    name: FunctionName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"]
    function: Function


class Prediction(Body):
    type: Literal["content"]
    content: Content


class ChatInput(Body):
    """The fields that go into the chat template."""

    messages: FailFastList[Message] = Field(min_length=1)
    tools: FailFastList[Tool] = Field([], max_length=128)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Json = {}
    add_special_tokens: bool = False


class ChatCompletionRequest(GenerationRequest, ChatInput):
    model_config = ConfigDict(title="Chat")

    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    prediction: Prediction | None = None
    # Labels, with no effect on the reply.
    metadata: Json | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    # Accepted only at the values that change nothing.
    store: Literal[False] = False
    echo: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    modalities: FailFastList[Literal["text"]] = ["text"]


class CompletionRequest(GenerationRequest):
    model_config = ConfigDict(title="Completion")

    prompt: str | FailFastList[TokenId] | FailFastList[str] | FailFastList[FailFastList[TokenId]]
    logprobs: NumLogprobs | None = None
    echo: bool = False
    add_special_tokens: bool = True
    best_of: Literal[1] = 1

    @cached_property
    def prompts(self) -> list[str | list[int]]:
        """The request's one prompt or several, each as text or as tokens."""
        if isinstance(self.prompt, str):
            return [self.prompt]
        several = [item for item in self.prompt if not isinstance(item, int)]
        return several or [[item for item in self.prompt if isinstance(item, int)]]


class TokenizeCompletionRequest(Body):
    model_config = ConfigDict(title="TokenizeText")

    model: str | None = None
    prompt: str
    add_special_tokens: bool = True


class TokenizeChatRequest(ChatInput):
    model_config = ConfigDict(title="TokenizeChat")

    model: str | None = None


class DetokenizeRequest(Body):
    model_config = ConfigDict(title="Detokenize")

    model: str | None = None
    tokens: FailFastList[TokenId] = Field(max_length=1 << 20)


BODIES: tuple[type[Body], ...] = (
    ChatCompletionRequest,
    CompletionRequest,
    TokenizeCompletionRequest,
    TokenizeChatRequest,
    DetokenizeRequest,
)
