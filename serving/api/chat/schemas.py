"""Reads the JSON schema of a tool's parameters, as far as the grammar and the parser need."""

from typing import Any, Protocol
from urllib.parse import unquote

from serving.api.body import Json

# The keywords that constrain a value of each type.
KEYWORDS_BY_TYPE = {
    "object": {
        "properties",
        "required",
        "additionalProperties",
        "patternProperties",
        "propertyNames",
        "minProperties",
        "maxProperties",
        "dependentRequired",
    },
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "integer": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "boolean": set[str](),
    "null": set[str](),
}
COMBINATORS = {"$ref", "anyOf", "oneOf", "allOf"}
CONSTRAINTS = COMBINATORS.union({"type", "enum", "const"}, *KEYWORDS_BY_TYPE.values())
MAX_ALTERNATIVES = 1024


class FunctionSpec(Protocol):
    """A function that the model may call."""

    name: str
    parameters: Json | None
    strict: bool


def parameters_of(function: FunctionSpec) -> Json:
    """Return the schema of a function's arguments. With none given, it takes none."""
    return {"type": "object"} | (function.parameters or {"additionalProperties": False})


def alternatives(schema: Any, root: Json) -> list[Json]:
    """Expand references, unions and lists of types into schemas that have one type at most.

    Annotations are left out. A combinator beside other constraints is left as it is.
    """
    found: list[Json] = []
    pending = [schema]
    seen: dict[int, Any] = {}  # holds each schema, so that its id stays its own
    while pending and len(found) < MAX_ALTERNATIVES:
        given = pending.pop()
        if given is False or id(given) in seen:
            continue
        seen[id(given)] = given
        own = given if isinstance(given, dict) else {}
        own = {key: value for key, value in own.items() if key in CONSTRAINTS}
        if own.get("propertyNames") == {"type": "string"}:  # Zod says so of every record
            del own["propertyNames"]
        branches = _branches(own, root)
        if branches is not None:
            pending += reversed(branches)
        elif isinstance(types := own.get("type"), list):
            found += [own | {"type": name} for name in types]
        else:
            found.append(own)
    return [{}] if pending else found


def property_schema(schema: Json, name: str) -> Any:
    properties = schema.get("properties")
    if isinstance(properties, dict) and name in properties:
        return properties[name]
    return schema.get("additionalProperties", True)


def listed_values(schema: Json) -> list[Any] | None:
    """Return the values of an `enum` or a `const`, or None if the schema has neither."""
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def _branches(schema: Json, root: Json) -> list[Any] | None:
    """Return the schemas that this one is merely the union of, or None if it is no such thing."""
    if len(schema.keys() - {"type"}) != 1:
        return None
    if isinstance(reference := schema.get("$ref"), str):
        return [_resolve(reference, root)]
    if isinstance(parts := schema.get("allOf"), list) and len(parts) == 1:
        return parts
    branches = schema.get("anyOf", schema.get("oneOf"))
    if not isinstance(branches, list):
        return None
    if "type" not in schema:
        return branches
    inherited = {"type": schema["type"]}
    return [inherited | each if isinstance(each, dict) else each for each in branches]


def _resolve(reference: str, root: Json) -> Any:
    """Follow a JSON pointer within the schema. One that leads nowhere allows any value."""
    if reference != "#" and not reference.startswith("#/"):
        return True
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            return True
    return target
