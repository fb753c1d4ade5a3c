"""Writes the rules for a tool's arguments, which may come in any order.

llguidance's own JSON rules fix the order of an object's properties. So objects, arrays and unions
are written here, and only plain values are left to it. An object is a parametric rule, whose
parameter has a bit for each property that has been written.
"""

import json
from collections.abc import Iterable
from typing import Any

from serving.api.body import Json
from serving.api.chat.arguments import to_json, write_arguments, xml_value
from serving.api.chat.markup import (
    GEMMA_QUOTE,
    XML_KEY_END,
    XML_KEY_START,
    XML_VALUE_END,
    ArgumentSyntax,
)
from serving.api.chat.schemas import (
    COMBINATORS,
    KEYWORDS_BY_TYPE,
    FunctionSpec,
    alternatives,
    listed_values,
    parameters_of,
    property_schema,
)
from serving.api.errors import ApiError
from serving.api.grammar.formats import json_rule, regex_rule
from serving.api.grammar.lark import ANY_TEXT, Lark, literal, without
from serving.sampling.grammar import rule_error

PARAMETER_BITS = 64
COMMA, COLON = "/, ?/", "/: ?/"
# Any JSON string with no lone surrogate. llguidance's own rule lacks the escape of a slash.
JSON_STRING = (
    r'/"([^"\\\x00-\x1f]|\\["\\\x2fbfnrt]'
    r"|\\u(?i:[0-9a-ce-f][0-9a-f]{3}|d[0-7][0-9a-f]{2})|\\u(?i:d[89ab][0-9a-f]{2})"
    r'\\u(?i:d[c-f][0-9a-f]{2}))*"/'
)
JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "json_allow_general_unicode_escapes": True,
}
# What the rules here enforce of objects and arrays.
OWN_KEYWORDS = {"properties", "required", "additionalProperties", "items", "minItems", "maxItems"}
OTHER_KEYWORDS = (
    COMBINATORS | KEYWORDS_BY_TYPE["object"] | KEYWORDS_BY_TYPE["array"]
) - OWN_KEYWORDS
PYTHON_SPELLINGS = {"boolean": '"True" | "False"', "null": '"None"'}


def arguments_rule(lark: Lark, function: FunctionSpec, syntax: ArgumentSyntax) -> str:
    """Write the rule for a function's arguments, or refuse a schema that cannot be kept."""
    schema = parameters_of(function)
    if schema["type"] != "object":
        raise ApiError(f"tools: the parameters of {function.name} must be an object", "tools")
    if function.strict and (reason := rule_error(ordered_arguments_rule(function))):
        raise _not_strict(function, reason)
    rules = {"json": JsonRules, "xml": XmlRules, "gemma": GemmaRules}[syntax]
    return rules(lark, function).arguments()


def ordered_arguments_rule(function: FunctionSpec) -> str:
    """Write llguidance's own rule, for JSON with its properties in the schema's order."""
    options = JSON_OPTIONS | {"lenient": not function.strict}
    return json_rule(parameters_of(function), "tools", options)


class JsonRules:
    """Writes one function's arguments in JSON. Other syntaxes spell the parts differently."""

    def __init__(self, lark: Lark, function: FunctionSpec) -> None:
        self.lark = lark
        self.function = function
        self.root = parameters_of(function)
        self._names: dict[str, str] = {}  # of each schema's rule, since a schema may hold itself

    def arguments(self) -> str:
        return self.lark.rule(*(self._simple(schema) for schema in self._root_objects()))

    def value(self, schema: Any) -> str:
        options = alternatives(schema, self.root) or [{}]
        key = json.dumps(options)
        if key not in self._names:
            self._names[key] = name = self.lark.new_name()
            self.lark.define(name, [self._simple(option) for option in options])
        return self._names[key]

    def member(self, name: str, schema: Any) -> str:
        return f"{literal(to_json(name))} {COLON} {self.value(schema)}"

    def other_member(self, names: Iterable[str], schema: Any) -> str:
        """Write a member whose key is none of `names`."""
        key = self.other_key(r'/"([^"\\\x00-\x1f]|\\["\\nrt])*"/', map(to_json, names))
        return f"{key} {COLON} {self.value(schema)}"

    def plain_value(self, schema: Json) -> str:
        """Write a value that has no parts. What llguidance cannot enforce of it is dropped."""
        if schema == {"type": "string"}:
            return self.lark.terminal(JSON_STRING)
        options = JSON_OPTIONS | {"lenient": True}
        no_pattern = {key: value for key, value in schema.items() if key != "pattern"}
        only_type = {key: value for key, value in schema.items() if key == "type"}
        rules = (json_rule(each, "tools", options) for each in (schema, no_pattern, only_type, {}))
        return self.lark.rule(next(rule for rule in rules if not rule_error(rule)))

    def exactly(self, schema: Json, keyword: str) -> str:
        """Write a strict schema that has a keyword which only llguidance's own rules enforce."""
        whole = _rebase(schema) | {"$defs": {"root": _rebase(self.root)}}
        return self.lark.rule(json_rule(whole, "tools", JSON_OPTIONS))

    def other_key(self, pattern: str, taken: Iterable[str]) -> str:
        excluded = " | ".join(filter(None, map(literal, taken)))
        return self.lark.terminal(f"{pattern} & ~({excluded})" if excluded else pattern)

    def members(self, schema: Json, separator: str) -> str:
        """Write an object's members in any order: each at most once, and all that are required."""
        required = [name for name in _as(list, schema.get("required")) if isinstance(name, str)]
        declared = list(dict.fromkeys([*required, *_as(dict, schema.get("properties"))]))
        names = [name for name in declared if property_schema(schema, name) is not False]
        member, more = self.lark.new_name(), self.lark.new_name()
        choices = []
        for bit, name in enumerate(names):
            written = self.member(name, property_schema(schema, name))
            if bit < PARAMETER_BITS:
                choices.append(f"{written} {more}::set_bit({bit}) %if bit_clear({bit})")
            else:
                choices.append(f"{written} {more}::_")
        others = schema.get("additionalProperties", True)
        if others is not False or "patternProperties" in schema:
            choices.append(f"{self.other_member(declared, others or True)} {more}::_")
        if not choices:
            return ""
        needed = min(len(set(required).intersection(names)), PARAMETER_BITS)
        end = f'"" %if is_ones([0:{needed}])' if needed else '""'
        go_on = f"{separator} {member}::_"
        if len(choices) == len(names) <= PARAMETER_BITS:  # a separator needs a member to follow
            go_on += f" %if not(is_ones([0:{len(names)}]))"
        self.lark.define(f"{member}::_ ", choices)
        self.lark.define(f"{more}::_ ", [end, go_on])
        return self.lark.rule(f"{member}::0x0") + ("" if needed else "?")

    def _root_objects(self) -> list[Json]:
        objects = [each for each in alternatives(self.root, self.root) if _type(each) == "object"]
        return objects or [{"type": "object"}]

    def _simple(self, schema: Json) -> str:
        """Write a schema that is no union."""
        if self.function.strict and (keyword := _beyond_own_rules(schema)):
            return self.exactly(schema, keyword)
        if listed_values(schema) is None and _type(schema) == "object":
            return f'"{{" {self.members(schema, COMMA)} "}}"'
        if listed_values(schema) is None and _type(schema) == "array":
            return self._array(schema)
        return self.plain_value({k: v for k, v in schema.items() if k not in COMBINATORS})

    def _array(self, schema: Json) -> str:
        least, most = _bounds(schema, "minItems", "maxItems")
        if most == 0:
            return '"[" "]"'
        item = self.value(True if "prefixItems" in schema else schema.get("items", True))
        if most == 1:
            items = item
        else:
            items = f"{item} ({COMMA} {item}){{{max(least - 1, 0)},{most - 1 if most else ''}}}"
        return f'"[" ({items}){"" if least else "?"} "]"'


class _RawStringRules(JsonRules):
    """What the syntaxes share whose strings have no escapes."""

    def exactly(self, schema: Json, keyword: str) -> str:
        raise _not_strict(self.function, f"{keyword} is not supported in this model's calls")

    def raw_string(self, schema: Json, end: str) -> str:
        """Write a string's text, and the marker that ends it."""
        least, most = _bounds(schema, "minLength", "maxLength")
        text = ANY_TEXT
        if least or most is not None:
            text = f"/(?s:.{{{least},{'' if most is None else most}}})/"
        if pattern := _as(str, schema.get("pattern")).rstrip("\\"):
            inner = pattern.removeprefix("^")
            inner = inner if inner.endswith("\\$") else inner.removesuffix("$")
            before = "" if pattern.startswith("^") else "(?s:.*)"
            after = "(?s:.*)" if pattern.endswith(inner) else ""
            both = f"{text} & {regex_rule(f'{before}(?:{inner}){after}', 'tools')}"
            text = text if rule_error(f"TEXT\nTEXT: {both}") else both
        return self.lark.until(without([end], text), end)


class XmlRules(_RawStringRules):
    """Qwen's `<parameter=KEY>` tags. A string is written bare, and any other value as JSON."""

    def __init__(self, lark: Lark, function: FunctionSpec) -> None:
        super().__init__(lark, function)
        self._json = JsonRules(lark, function)

    def arguments(self) -> str:
        objects = self._root_objects()
        for schema in objects:
            if self.function.strict and (keyword := _beyond_own_rules(schema)):
                self.exactly(schema, keyword)
        return self.lark.rule(*(self.members(schema, "") or '""' for schema in objects))

    def member(self, name: str, schema: Any) -> str:
        return f"{literal(XML_KEY_START + name + XML_KEY_END)} {self.value(schema)}"

    def other_member(self, names: Iterable[str], schema: Any) -> str:
        taken = (XML_KEY_START + name + XML_KEY_END for name in names)
        key = self.other_key(rf"/{XML_KEY_START}[^>\n]+>\n/", taken)
        return f"{key} {self.value(schema)}"

    def value(self, schema: Any) -> str:
        options = alternatives(schema, self.root) or [{}]
        return self.lark.rule(*map(self._tagged, options)) + ' "\\n"'

    def _tagged(self, schema: Json) -> str:
        """Write a value that is no union, up to the end of its closing tag."""
        if values := listed_values(schema):
            return " | ".join(literal(xml_value(value) + XML_VALUE_END) for value in values)
        if _type(schema) in ("string", None):
            return self.raw_string(schema, XML_VALUE_END)
        spellings = [self._json.value(schema), PYTHON_SPELLINGS.get(str(_type(schema)))]
        return f"({' | '.join(filter(None, spellings))}) {literal(XML_VALUE_END)}"


class GemmaRules(_RawStringRules):
    """Gemma 4's objects, which have bare keys and a token of their own for a quote."""

    def member(self, name: str, schema: Any) -> str:
        return f"{literal(name)} {COLON} {self.value(schema)}"

    def other_member(self, names: Iterable[str], schema: Any) -> str:
        key = self.other_key(r"/[^{}\[\],:<\s][^{}\[\],:<\n]*/", names)
        return f"{key} {COLON} {self.value(schema)}"

    def plain_value(self, schema: Json) -> str:
        if values := listed_values(schema):
            written = (write_arguments("gemma", value) for value in values)
            return self.lark.rule(*map(self._with_quotes, written))
        if _type(schema) is None:
            return self.value({"type": list(KEYWORDS_BY_TYPE)})
        if _type(schema) == "string":
            return f"{self.lark.marker(GEMMA_QUOTE)} {self.raw_string(schema, GEMMA_QUOTE)}"
        spellings = [super().plain_value(schema), PYTHON_SPELLINGS.get(str(_type(schema)))]
        return self.lark.rule(*filter(None, spellings))

    def _with_quotes(self, text: str) -> str:
        return f" {self.lark.marker(GEMMA_QUOTE)} ".join(map(literal, text.split(GEMMA_QUOTE)))


def _type(schema: Json) -> str | None:
    """Return a schema's type, or None if it has none that is known."""
    name = schema.get("type", "object" if "properties" in schema else None)
    return name if isinstance(name, str) and name in KEYWORDS_BY_TYPE else None


def _beyond_own_rules(schema: Json) -> str | None:
    """Name a keyword of the schema that the rules here would not enforce."""
    if len(_as(dict, schema.get("properties"))) > PARAMETER_BITS:
        return f"an object of over {PARAMETER_BITS} properties"
    return min(OTHER_KEYWORDS.intersection(schema), default=None)


def _bounds(schema: Json, lower: str, upper: str) -> tuple[int, int | None]:
    least, most = max(_as(int, schema.get(lower)), 0), schema.get(upper)
    return int(least), int(most) if isinstance(most, int) and most >= least else None


def _as(kind: type, value: Any) -> Any:
    """Return a keyword's value, or an empty one if it has the wrong type."""
    return value if isinstance(value, kind) else kind()


def _rebase(schema: Any) -> Any:
    """Point a schema's references at a copy of their root, under `$defs`."""
    if isinstance(schema, list):
        return [_rebase(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    rebased = {key: _rebase(value) for key, value in schema.items()}
    if isinstance(reference := schema.get("$ref"), str):
        rebased["$ref"] = reference.replace("#", "#/$defs/root", 1)
    return rebased


def _not_strict(function: FunctionSpec, reason: str) -> ApiError:
    message = f"tools: {function.name} is strict, and its schema cannot be enforced: {reason}"
    return ApiError(message, "tools")
