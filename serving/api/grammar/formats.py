"""Writes a reply's format as a rule: a JSON schema, a pattern or a list of choices.

`param` is always the request's field to blame for an error.
"""

import json
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from serving.api.body import Json
from serving.api.errors import ApiError

# One layout only: given a choice of white space, a model may write it for ever.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
MAX_OPTIONAL_PROPERTIES = 512
REGEX_ESCAPES = {"/": "x2f", "\n": "n", "\r": "r"}  # each of these would end a pattern in Lark


def json_rule(schema: Json | str, param: str, options: Json = JSON_LAYOUT) -> str:
    try:
        parsed = from_json(schema) if isinstance(schema, str) else schema
        check_optional_properties(parsed, param)
        return "%json " + json.dumps({**_without_string_names(parsed), "x-guidance": options})
    except (ValueError, TypeError):
        raise ApiError(f"{param}: the schema is not a JSON object", param) from None


def check_optional_properties(schema: Any, param: str) -> None:
    """Refuse what llguidance would take seconds to compile, and then could not follow."""
    if isinstance(schema, list):
        for item in schema:
            check_optional_properties(item, param)
    elif isinstance(schema, dict):
        properties, required = schema.get("properties"), schema.get("required")
        names = set(map(str, required)) if isinstance(required, list) else set()
        run = 0
        for name in properties if isinstance(properties, dict) else ():
            run = 0 if name in names else run + 1
            if run > MAX_OPTIONAL_PROPERTIES:
                raise ApiError(
                    f"{param}: an object has over {MAX_OPTIONAL_PROPERTIES} optional properties"
                    " in a row; make some required, or split the object",
                    param,
                )
        check_optional_properties(list(schema.values()), param)


def _without_string_names(schema: Any) -> Any:
    """Drop Zod's rule that a record's keys are strings, which llguidance would refuse."""
    if isinstance(schema, list):
        return [_without_string_names(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    is_record = schema.get("type") == "object" and schema.get("propertyNames") == {"type": "string"}
    kept = (key for key in schema if not (is_record and key == "propertyNames"))
    return {key: _without_string_names(schema[key]) for key in kept}


def regex_rule(pattern: str, param: str) -> str:
    parts = []
    escaped = False
    for character in pattern:
        if character in REGEX_ESCAPES and not escaped:
            parts.append("\\")
        parts.append(REGEX_ESCAPES.get(character, character))
        escaped = character == "\\" and not escaped
    if escaped or not pattern:
        raise ApiError(f"{param}: the pattern is empty, or ends in a backslash", param)
    return f"/{''.join(parts)}/"


def choice_rule(choices: Sequence[str]) -> str:
    return " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
