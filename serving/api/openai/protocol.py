"""The bodies of OpenAI's completions and chat completions, with vLLM's extensions.

The OpenAPI document publishes each class under its `title`, or else its name, so keep those.
"""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from serving.api.body import EMPTY_VALUES, MAX_ENTRIES, Body, FailFastList, Json, limit_entries

MAX_CHOICES = 128


def advise(advice: str) -> WrapValidator:
    """Explain a field's refusal with this advice, and not with the list of its values."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"{ascii(value)[:64]} is not supported; {advice}") from None

    return WrapValidator(validate)


def _without_empty_strings(strings: Any) -> Any:
    """Read one string as a list of it, and leave out any that are empty."""
    strings = [strings] if isinstance(strings, str) else strings
    return [each for each in strings if each != ""] if isinstance(strings, list) else strings


TEXT_ONLY = advise("the server takes text only")
FUNCTIONS_ONLY = advise("there are no built-in tools, only the client's own functions")

TokenId = Annotated[int, Field(ge=0, strict=True)]
TokenCount = Annotated[int, Field(ge=0, strict=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
ShortString = Annotated[str, Field(max_length=256)]
_Strings = Annotated[FailFastList[ShortString], Field(max_length=16)]
StopStrings = Annotated[
    _Strings, BeforeValidator(_without_empty_strings, json_schema_input_type=_Strings | ShortString)
]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
NumLogprobs = Annotated[int, Field(ge=0, le=20, strict=True)]
LogitBias = dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]]
FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
GuidedChoices = Annotated[FailFastList[str], Field(min_length=1)]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    content: Json = Field({}, alias="schema")
    strict: bool = False


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Body):
    UNSUPPORTED = dict.fromkeys(
        ["grammar", "structural_tag", "whitespace_pattern"], "use `json`, `regex` or `choice`"
    )

    json_schema: Json | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: GuidedChoices | None = None


class GenerationRequest(Body):
    """The fields that every request for a reply takes."""

    UNSUPPORTED = {
        **dict.fromkeys(
            ["guided_grammar", "grammar", "ebnf", "regex", "json_schema", "structural_tag"],
            "use `response_format` or `structured_outputs`",
        ),
        **dict.fromkeys(
            ["guided_whitespace_pattern", "logits_processors", "allowed_token_ids", "mirostat"],
            "leave it out",
        ),
        **dict.fromkeys(["prompt_embeds", "audio"], "the server takes and gives text only"),
        **dict.fromkeys(["functions", "function_call"], "use `tools` and `tool_choice`"),
        **dict.fromkeys(
            ["n_predict", "max_new_tokens", "thinking_token_budget"], "use `max_tokens`"
        ),
        "repeat_penalty": "use `repetition_penalty`",
        "lora_path": "choose an adapter by `model`",
        "chat_template": "start the server with --chat-template",
        "documents": "pass them in `chat_template_kwargs`",
        "web_search_options": "there are no built-in tools",
        "moderation": "the server has no moderation model",
    }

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
    stop: StopStrings = []
    bad_words: Annotated[FailFastList[ShortString], Field(max_length=256)] = []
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
    priority: int = 0  # among a tenant's requests, a lower one goes earlier
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = Field(
        None, ge=-1
    )  # keep the last so many; -1: all that fit
    prompt_logprobs: NumLogprobs | None = None
    return_token_ids: bool = False
    include_reasoning: bool = True
    # Some clients always send these, so they are accepted at the values that change nothing.
    use_beam_search: Literal[False] = False
    length_penalty: float = Field(1.0, ge=1, le=1)

    @classmethod
    def is_unset(cls, name: str, value: Any) -> bool:
        """An empty value stands for the default too. But an empty schema allows any JSON."""
        field = cls.model_fields.get(name)
        is_optional = field is not None and not field.is_required() and name != "guided_json"
        return value is None or (is_optional and value in EMPTY_VALUES)

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens


class TextPart(Body):
    type: Annotated[Literal["text", "refusal"], TEXT_ONLY]
    text: str = ""
    refusal: str = ""


Content = FailFastList[TextPart] | str


def text_of(content: Content | None) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text or part.refusal for part in content or [])


class CalledFunction(Body):
    name: str
    arguments: str = ""


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    UNSUPPORTED = {"audio": "the server takes text only", "function_call": "use `tool_calls`"}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    tool_calls: FailFastList[ToolCall] = []
    tool_call_id: str | None = None
    reasoning: str = ""
    reasoning_content: str = ""  # its older name
    refusal: str = ""

    @classmethod
    def is_unset(cls, name: str, value: Any) -> bool:
        is_returned = name in ("reasoning", "reasoning_content", "refusal")
        return value is None or (is_returned and not value)

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only the assistant makes tool_calls")
        if self.content is None and self.role != "assistant":
            raise ValueError("it has no content")
        return self


class Function(Body):
    name: FunctionName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Tool(Body):
    type: Annotated[Literal["function"], FUNCTIONS_ONLY]
    function: Function


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: FailFastList[Tool]


class AllowedToolChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


def _kind_of_choice(choice: Any) -> str:
    return "Allowed" if isinstance(choice, dict) and "allowed_tools" in choice else "Named"


# Only the right branch is tried, or the other would report the choice's fields as unknown.
ChosenTools = Annotated[
    Annotated[Tool, Tag("Named")] | Annotated[AllowedToolChoice, Tag("Allowed")],
    Discriminator(_kind_of_choice),
]


class Prediction(Body):
    type: Literal["content"]
    content: Content


class Reasoning(Body):
    effort: ReasoningEffort | None = None


class TemplateOptions(Body):
    """The fields that set the chat template's variables."""

    chat_template_kwargs: Json = {}
    enable_thinking: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
    reasoning: Reasoning = Reasoning()


class ChatInput(TemplateOptions):
    """The fields that go into the chat template."""

    messages: FailFastList[Message] = Field(min_length=1)
    tools: FailFastList[Tool] = Field([], max_length=128)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False


class ChatCompletionRequest(GenerationRequest, ChatInput):
    model_config = ConfigDict(title="Chat")

    ALWAYS_PARSES_REASONING: ClassVar[bool] = False  # even without `api.reasoning_parser`

    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    tool_choice: Literal["none", "auto", "required"] | ChosenTools = "auto"
    parallel_tool_calls: bool = True
    prediction: Prediction | None = None
    # Labels, with no effect on the reply.
    metadata: Json | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    store: bool = False
    service_tier: str = "auto"
    # Accepted only at the values that change nothing.
    echo: Literal[False] = False
    modalities: FailFastList[Annotated[Literal["text"], TEXT_ONLY]] = ["text"]

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class TranslatedRequest(ChatCompletionRequest):
    """The request of another protocol, as a chat completion's."""

    ALWAYS_PARSES_REASONING = True


class SingleChoiceRequest(GenerationRequest, TemplateOptions):
    """The base of another protocol's request. Its reply has no place for choices or token ids."""

    n: Literal[1] = 1
    prompt_logprobs: None = None
    return_token_ids: Literal[False] = False

    def shared_fields(self) -> Json:
        """Return the fields that were given, of those that a chat completion has too."""
        shared = self.model_fields_set.intersection(SingleChoiceRequest.model_fields)
        return self.model_dump(include=shared, by_alias=True)


class CompletionRequest(GenerationRequest):
    model_config = ConfigDict(title="Completion")

    prompt: str | FailFastList[TokenId] | FailFastList[str] | FailFastList[FailFastList[TokenId]]
    logprobs: NumLogprobs | None = None
    echo: bool = False
    suffix: str = ""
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
