"""The body of a request to /v1/messages. It also takes the chat completion's sampling fields."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from serving.api.body import Body, FailFastList, Json
from serving.api.openai.protocol import (
    FUNCTIONS_ONLY,
    TEXT_ONLY,
    FunctionName,
    ReasoningEffort,
    SingleChoiceRequest,
    StopStrings,
    TextPart,
)

BlockType = Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]


class ContentBlock(Body):
    """One block of a message. Its type says which of the fields it has."""

    type: Annotated[BlockType, TEXT_ONLY]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: FailFastList[TextPart] | str = ""


class Turn(Body):
    role: Literal["system", "user", "assistant"]
    content: FailFastList[ContentBlock] | str


class MessagesTool(Body):
    type: Annotated[Literal["custom"], FUNCTIONS_ONLY] = "custom"
    name: FunctionName
    description: str | None = None
    input_schema: Json | None = None
    strict: bool = False


class MessagesToolChoice(Body):
    type: Literal["none", "auto", "any", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(Body):
    type: Literal["json_schema"]
    content: Json = Field(alias="schema")


class OutputConfig(Body):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class MessagesRequest(SingleChoiceRequest):
    model_config = ConfigDict(title="Messages")

    UNSUPPORTED = SingleChoiceRequest.UNSUPPORTED | {
        "container": "the server runs no code",
        "mcp_servers": "list their tools in `tools`, and call them from the client",
    }

    messages: FailFastList[Turn] = Field(min_length=1)
    system: FailFastList[TextPart] | str = ""
    stop_sequences: StopStrings = []
    tools: FailFastList[MessagesTool] = Field([], max_length=128)
    tool_choice: MessagesToolChoice = MessagesToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    context_management: Json = {}  # leave to shorten the history, which is never taken
