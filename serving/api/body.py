"""Parses and validates JSON request bodies, for any protocol."""

import codecs
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from serving.api.errors import ApiError

MAX_ENTRIES = 4096  # in one object; pydantic builds a separate error for each bad entry
MAX_NESTING = 200  # pydantic's own limit
UNION_BRANCHES = ("str", "constrained-str")  # pydantic puts these in an error's path

T = TypeVar("T")

Json = dict[str, Any]
FailFastList = Annotated[list[T], Field(fail_fast=True)]  # validation stops at the first bad item


def limit_entries(data: Any) -> Any:
    if isinstance(data, dict) and len(data) > MAX_ENTRIES:
        raise ValueError(f"it has over {MAX_ENTRIES} entries")
    return data


class Body(BaseModel):
    """A JSON object that refuses unknown fields, and reads null as a field's default."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        limit_entries(data)
        return {key: value for key, value in data.items() if value is not None}


class EchoedBody(Body):
    """A part of a reply that clients send back whole. Unknown fields pass if they are empty."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _refuse_unknown_values(self) -> Self:
        for key, value in (self.model_extra or {}).items():
            if value:
                raise ValueError(f"{key} is not supported")
        return self


BodyT = TypeVar("BodyT", bound=Body)


def parse(body_type: type[BodyT], content: bytes) -> BodyT:
    """Validate a request's body, or raise a 400 that names the field at fault."""
    try:
        return body_type.model_validate_json(content.removeprefix(codecs.BOM_UTF8))
    except ValidationError as invalid:
        errors = invalid.errors(include_input=False)
    # Of a union's branches, the one that got furthest says the most.
    error = max(errors, key=lambda error: len(error["loc"]))
    keys = map(str, error["loc"])
    path = [key[:64] for key in keys if key not in UNION_BRANCHES and "[" not in key]
    reason = "this field is not supported" if error["type"] == "extra_forbidden" else error["msg"]
    if "recursion limit" in reason:
        reason = f"it is nested over {MAX_NESTING} deep"
    raise ApiError(f"{'.'.join(path) or 'body'}: {reason[:300]}", path[0] if path else None)
