"""How each family of models marks its reasoning and its tool calls.

The names of the formats are those of vLLM's parsers. The grammar, the parser and the chat template
all work from these tables.
"""

from dataclasses import dataclass
from typing import Literal

CALL_ID = "\0"  # in a marker, stands for an id that the model makes up
CALL_ID_LENGTH = 9
CALL_ID_PATTERN = f"[A-Za-z0-9]{{{CALL_ID_LENGTH}}}"

XML_KEY_START, XML_KEY_END, XML_VALUE_END = "<parameter=", ">\n", "\n</parameter>"
GEMMA_QUOTE = '<|"|>'
PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}  # as Jinja writes them

ArgumentSyntax = Literal["json", "xml", "gemma"]


@dataclass(frozen=True, kw_only=True)
class CallForm:
    """One way to write calls: `opening`, `list_start`, the calls, and `list_end`.

    Each call is `before_name`, the name, `after_name`, the arguments and `closing`.
    """

    opening: str  # what tells calls from an answer
    list_start: str = ""
    before_name: str = ""
    after_name: str = ""
    closing: str = ""
    separator: str | None = None  # between two calls; None if there can be only one
    list_end: str = ""

    def write(self, calls: list[tuple[str, str]]) -> str:
        """Write calls, each given as its name and the text of its arguments."""
        before, after, closing = (
            marker.replace(CALL_ID, "a" * CALL_ID_LENGTH)
            for marker in (self.before_name, self.after_name, self.closing)
        )
        texts = [before + name + after + arguments + closing for name, arguments in calls]
        joined = (self.separator or "\n" + self.opening).join(texts)
        return self.opening + self.list_start + joined + self.list_end


@dataclass(frozen=True)
class ToolFormat:
    forms: tuple[CallForm, ...]  # the model may use any; we write the first
    syntax: ArgumentSyntax = "json"
    may_follow_text: bool = True  # otherwise the calls are the whole reply
    after_text: str = ""  # what ends a text that calls follow

    @property
    def openings(self) -> list[str]:
        return list(dict.fromkeys(form.opening for form in self.forms))


@dataclass(frozen=True)
class ReasoningFormat:
    start: str
    end: str
    answer_starts: tuple[str, ...] = ()  # one of these comes before an answer
    always_apart: bool = False  # the reply makes no sense to a client unless it is parsed
    inline_in_history: bool = False  # the template has no field for it


def _json_list(opening: str, list_start: str = "[", closing: str = "}") -> CallForm:
    return CallForm(
        opening=opening,
        list_start=list_start,
        before_name='{"name": "',
        after_name='", "arguments": ',
        closing=closing,
        separator=", ",
        list_end="]",
    )


_HERMES = CallForm(
    opening="<tool_call>",
    before_name='\n{"name": "',
    after_name='", "arguments": ',
    closing="}\n</tool_call>",
    separator="\n<tool_call>",
)
_QWEN_XML = CallForm(
    opening="<tool_call>",
    before_name="\n<function=",
    after_name=">\n",
    closing="</function>\n</tool_call>",
    separator="\n<tool_call>",
)
_LLAMA = tuple(
    CallForm(opening=tag + start, after_name='", "parameters": ', closing="}")
    for tag in ("", "<|python_tag|>")
    for start in ('{"name": "', '{"type": "function", "name": "')
)
_MISTRAL = (
    *(
        CallForm(opening="[TOOL_CALLS]", after_name=after_name, separator="[TOOL_CALLS]")
        for after_name in ("[ARGS]", f"[CALL_ID]{CALL_ID}[ARGS]")
    ),
    *(
        _json_list("[TOOL_CALLS]", list_start, closing)
        for list_start in ("[", " [")
        for closing in ("}", f', "id": "{CALL_ID}"}}')
    ),
)
_GEMMA = CallForm(
    opening="<|tool_call>", before_name="call:", closing="<tool_call|>", separator="<|tool_call>"
)
# Harmony names the recipient after the channel or before it, and may leave out the type.
_HARMONY = tuple(
    CallForm(opening=opening, after_name=f"{channel}{content_type}<|message|>")
    for opening, channel in (
        ("<|channel|>commentary to=functions.", ""),
        (" to=functions.", "<|channel|>commentary"),
    )
    for content_type in (" <|constrain|>json", " json", "")
)
_HARMONY_NEXT = "<|end|><|start|>assistant"

TOOL_FORMATS = {
    "hermes": ToolFormat((_HERMES,)),
    "qwen3_xml": ToolFormat((_QWEN_XML,), "xml"),
    "qwen3_coder": ToolFormat((_QWEN_XML,), "xml"),
    "llama3_json": ToolFormat(_LLAMA, may_follow_text=False),
    "mistral": ToolFormat(_MISTRAL),
    "granite": ToolFormat((_json_list("<|tool_call|>"), _json_list("<tool_call>"))),
    "gemma4": ToolFormat((_GEMMA,), "gemma"),
    "openai": ToolFormat(_HARMONY, after_text=_HARMONY_NEXT),
}

REASONING_FORMATS = {
    "qwen3": ReasoningFormat("<think>", "</think>"),
    "deepseek_r1": ReasoningFormat("<think>", "</think>"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]", inline_in_history=True),
    "gemma4": ReasoningFormat("<|channel>thought", "<channel|>", always_apart=True),
    "openai_gptoss": ReasoningFormat(
        "<|channel|>analysis<|message|>",
        _HARMONY_NEXT,
        answer_starts=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
        ),
        always_apart=True,
    ),
}


@dataclass(frozen=True)
class ReplyMarkup:
    """The markup that one request's reply may have."""

    reasoning: ReasoningFormat | None = None
    starts_in_reasoning: bool = False  # the prompt has opened it
    reasoning_apart: bool = False  # otherwise it stays in the text, with its markers
    tools: ToolFormat | None = None
    text_before_calls: bool = False

    def markers(self) -> list[str]:
        """Return all of its fixed text, in which special tokens must not be skipped."""
        found = []
        if self.reasoning:
            found += [self.reasoning.start, self.reasoning.end, *self.reasoning.answer_starts]
        if self.tools:
            found += [GEMMA_QUOTE, self.tools.after_text]
            found += [text for form in self.tools.forms for text in vars(form).values() if text]
        return found
