"""Parses and validates JSON request bodies, for any protocol."""

from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from serving.api.errors import ApiError

MAX_ENTRIES = 4096  # of an object; each bad one would get an error of its own
MAX_NESTING = 200  # pydantic's own

T = TypeVar("T")


def limit_entries(data: Any) -> Any:
    if isinstance(data, dict) and len(data) > MAX_ENTRIES:
        raise ValueError(f"it has over {MAX_ENTRIES} entries")
    return data


Json = dict[str, Any]
Many = Annotated[list[T], Field(fail_fast=True)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, data: Any) -> Any:
        if not isinstance(limit_entries(data), dict):
            return data
        return {key: value for key, value in data.items() if value is not None}


class Echoed(Body):
    """Clients send replies back whole, so other keys are allowed while they are empty."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _nothing_else(self) -> "Echoed":
        if used := [key for key, value in (self.model_extra or {}).items() if value]:
            raise ValueError(f"{used[0]} is not supported")
        return self


B = TypeVar("B", bound=Body)


def parse(kind: type[B], body: bytes) -> B:
    try:
        return kind.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as invalid:
        # Of a union's branches, the one that got furthest says the most.
        error = max(invalid.errors(include_input=False), key=lambda error: len(error["loc"]))
    branches = ("str", "constrained-str")
    path = [str(key)[:64] for key in error["loc"] if key not in branches and "[" not in str(key)]
    reason = "this field is not supported" if error["type"] == "extra_forbidden" else error["msg"]
    if "recursion limit" in reason:
        reason = f"it is nested over {MAX_NESTING} deep"
    raise ApiError(f"{'.'.join(path) or 'body'}: {reason[:300]}", path[0] if path else None)
