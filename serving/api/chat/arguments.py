"""Converts a tool call's arguments between JSON and the syntax that the model writes.

A reader takes the reply in pieces of any size, and gives out JSON as early as it can.
"""

import json
import re
from typing import Any, Protocol

from pydantic_core import from_json

from serving.api.body import Json
from serving.api.chat.markup import (
    GEMMA_QUOTE,
    PYTHON_LITERALS,
    XML_KEY_END,
    XML_KEY_START,
    XML_VALUE_END,
    ArgumentSyntax,
)
from serving.api.chat.schemas import alternatives, listed_values, property_schema
from serving.tokenizer.detokenizer import safe_length

XML_KEY = re.compile(f"\n?{XML_KEY_START}(.*){XML_KEY_END}")
XML_END = re.compile("\n?(?=</)")
# A bracket or a comma, or else a word once it is known whether that is a key or a literal.
GEMMA_TOKEN = re.compile(r" *(?:([{}\[\],])|([^{}\[\],:< ][^{}\[\],:<]*)(?:(:)|(?=[}\],])))")
JSON_TYPES = {
    "boolean": bool,
    "null": type(None),
    "integer": int,
    "number": int | float,
    "array": list,
    "object": dict,
}


class ArgumentReader(Protocol):
    done: bool

    def read(self, text: str) -> tuple[str, str]:
        """Return the JSON for the start of `text`, and the rest, which must be offered again."""


def argument_reader(syntax: ArgumentSyntax, schema: Json) -> ArgumentReader:
    if syntax == "xml":
        return XmlReader(schema)
    return GemmaReader() if syntax == "gemma" else JsonReader()


def write_arguments(syntax: ArgumentSyntax, arguments: Any) -> str:
    if syntax == "gemma":
        return _to_gemma(arguments)
    if syntax == "json" or not isinstance(arguments, dict):
        return to_json(arguments)
    return "".join(
        f"{XML_KEY_START}{key}{XML_KEY_END}{xml_value(value)}{XML_VALUE_END}\n"
        for key, value in arguments.items()
    )


def parse_arguments(text: str) -> Any:
    """Parse the JSON of a call that may have been cut short, or raise ValueError."""
    return from_json(text or "{}", allow_partial="trailing-strings")


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def xml_value(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)


class JsonReader:
    """Passes JSON on as it is, up to the brace that closes the object."""

    def __init__(self) -> None:
        self.done = False
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def read(self, text: str) -> tuple[str, str]:
        for position, character in enumerate(text):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = character == "\\" and not self._escaped
                continue
            if character == '"':
                self._in_string = True
            elif character == "{":
                self._depth += 1
            elif character == "}":
                self._depth -= 1
            if self._depth == 0:
                self.done = True
                return text[: position + 1], text[position + 1 :]
        return text, ""


class XmlReader:
    """Reads Qwen's `<parameter=KEY>` tags. The schema gives the type of each bare value."""

    def __init__(self, schema: Json) -> None:
        self.done = False
        self._schema = schema
        self._before_key = "{"
        self._value_schemas: list[Json] | None = None  # None between two values

    def read(self, text: str) -> tuple[str, str]:
        converted = ""
        while not self.done:
            step = self._read_key if self._value_schemas is None else self._read_value
            piece, text = step(text)
            if not piece:
                break
            converted += piece
        return converted, text

    @property
    def _is_string(self) -> bool:
        return all(schema.get("type") == "string" for schema in self._value_schemas or [])

    def _read_key(self, text: str) -> tuple[str, str]:
        if end := XML_END.match(text):
            self.done = True
            return "{}" if self._before_key == "{" else "}", text[end.end() :]
        if not (key := XML_KEY.match(text)):
            return "", text
        self._value_schemas = alternatives(property_schema(self._schema, key[1]), self._schema)
        converted = f"{self._before_key}{to_json(key[1])}: "
        self._before_key = ", "
        return converted + ('"' if self._is_string else ""), text[key.end() :]

    def _read_value(self, text: str) -> tuple[str, str]:
        value, found, rest = text.partition(XML_VALUE_END)
        if not found:
            safe = safe_length(text, [XML_VALUE_END]) if self._is_string else 0
            return _escape(text[:safe]), text[safe:]
        converted = _escape(value) + '"' if self._is_string else self._typed(value)
        self._value_schemas = None
        return converted, rest

    def _typed(self, text: str) -> str:
        """Read a value as JSON if the schema allows the result, and otherwise as a string."""
        try:
            value = from_json(PYTHON_LITERALS.get(text, text), allow_inf_nan=False)
        except ValueError:
            return to_json(text)
        fits = any(_has_type(value, schema) for schema in self._value_schemas or [])
        return PYTHON_LITERALS.get(text, text) if fits else to_json(text)


class GemmaReader:
    """Reads Gemma 4's objects, whose keys are bare and whose strings have no escapes."""

    def __init__(self) -> None:
        self.done = False
        self._depth = 0
        self._in_string = False

    def read(self, text: str) -> tuple[str, str]:
        converted = ""
        while not self.done:
            piece, text = self._read_string(text) if self._in_string else self._read_token(text)
            if not piece:
                break
            converted += piece
        return converted, text

    def _read_string(self, text: str) -> tuple[str, str]:
        value, found, rest = text.partition(GEMMA_QUOTE)
        if found:
            self._in_string = False
            return _escape(value) + '"', rest
        safe = safe_length(text, [GEMMA_QUOTE])
        return _escape(text[:safe]), text[safe:]

    def _read_token(self, text: str) -> tuple[str, str]:
        if text.lstrip(" ").startswith(GEMMA_QUOTE):
            self._in_string = True
            return '"', text.lstrip(" ").removeprefix(GEMMA_QUOTE)
        if not (token := GEMMA_TOKEN.match(text)):
            return "", text
        mark, word, colon = token.groups()
        rest = text[token.end() :]
        if word:
            return f"{to_json(word)}: " if colon else PYTHON_LITERALS.get(word, word), rest
        self._depth += (mark == "{") - (mark == "}")
        self.done = self._depth == 0
        return ", " if mark == "," else mark, rest


def _escape(text: str) -> str:
    return to_json(text)[1:-1]


def _has_type(value: Any, schema: Json) -> bool:
    """Whether a value that is no string has a type that the schema allows."""
    if isinstance(value, str):
        return False
    if (values := listed_values(schema)) is not None:
        return value in values
    if "type" not in schema:
        return True
    expected: Any = JSON_TYPES.get(str(schema["type"]), ())
    return isinstance(value, expected) and isinstance(value, bool) == (expected is bool)


def _to_gemma(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_to_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_to_gemma, value)) + "]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else to_json(value)
