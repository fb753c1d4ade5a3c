"""Request bodies. A field that is not here, or that we cannot honour, is refused by name."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from serving.api.errors import ApiError

MAX_CHOICES = 128

TokenId = Annotated[int, Field(ge=0, strict=True)]
Count = Annotated[int, Field(ge=1, strict=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Alternatives = Annotated[int, Field(ge=0, le=20, strict=True)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class TextFormat(Body):
    type: Literal["text"]


class Generation(Body):
    model: str | None = None
    max_tokens: Count | None = None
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
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: Annotated[list[Stop], Field(max_length=16)] | Stop = []
    stop_token_ids: list[TokenId] = []
    ignore_eos: bool = False
    min_tokens: int = Field(0, ge=0)
    response_format: TextFormat | None = None
    user: str | None = None  # the caller's own label, with no effect on the reply
    cache_salt: str = ""
    speculation: bool = True
    learn: bool = True


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    """Clients send replies back whole, so other keys are allowed while they are empty."""

    model_config = ConfigDict(extra="allow")
    role: Literal["system", "developer", "user", "assistant"]
    content: list[TextPart] | str
    name: str | None = None

    @model_validator(mode="after")
    def _nothing_else(self) -> "Message":
        if used := [key for key, value in (self.model_extra or {}).items() if value]:
            raise ValueError(f"{used[0]} is not supported")
        return self

    def for_template(self) -> dict[str, str]:
        content = self.content
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else "\n".join(p.text for p in content),
            **({"name": self.name} if self.name else {}),
        }


class Chat(Generation):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tool_choice: Literal["none"] = "none"


class Completion(Generation):
    prompt: str | list[TokenId] | list[str] | list[list[TokenId]]
    logprobs: Alternatives | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1


class Tokenize(Body):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True


class Detokenize(Body):
    model: str | None = None
    tokens: list[TokenId]


B = TypeVar("B", bound=Body)


def parse(kind: type[B], body: bytes) -> B:
    try:
        return kind.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as invalid:
        # Of a union's branches, the one that got furthest says the most.
        error = max(invalid.errors(), key=lambda error: len(error["loc"]))
    branches = ("str", "constrained-str")
    path = [str(key) for key in error["loc"] if key not in branches and "[" not in str(key)]
    reason = "this field is not supported" if error["type"] == "extra_forbidden" else error["msg"]
    raise ApiError(f"{'.'.join(path) or 'body'}: {reason}", path[0] if path else None)
