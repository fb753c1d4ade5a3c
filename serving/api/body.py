"""Parses and validates JSON request bodies, for any protocol."""

import codecs
import logging
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError

from serving.api.errors import ApiError
from serving.api.http.json_limits import check_size

log = logging.getLogger(__name__)

MAX_ENTRIES = 4096  # in one object; pydantic builds a separate error for each bad entry
MAX_NESTING = 200  # pydantic's own limit
MAX_LOGGED_NAMES = 256
EMPTY_VALUES: tuple[object, ...] = ("", [], {})

# Fields that cannot change a reply, in whichever object they come.
LABELS = frozenset(
    {
        # The caller's own names for things, and hints for a hosted service.
        *("request_id", "metadata", "user", "user_profile_id", "workspace_id", "safety_identifier"),
        *("cache_control", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("store", "storage_routing", "service_tier", "speed", "inference_geo", "diagnostics"),
        *(
            "access_programs",
            "image",
            "background_options",
            "include_obfuscation",
            "eager_input_streaming",
            "verbosity",
        ),
        *("budget_tokens", "display", "summary", "generate_summary", "context", "mode"),
        *("allowed_callers", "defer_loading", "input_examples", "output_schema"),
        # What a protocol's replies or its client library add, and clients send back.
        *("id", "index", "status", "phase", "annotations", "citations", "logprobs", "caller"),
        *("signature", "encrypted_content", "data", "is_error", "provider_specific_fields"),
        *("parsed", "parsed_arguments", "parsed_output", "thinking_blocks"),
    }
)

T = TypeVar("T")

Json = dict[str, Any]
FailFastList = Annotated[list[T], Field(fail_fast=True)]  # validation stops at the first bad item

_logged_names: set[str] = set()


def limit_entries(data: Any) -> Any:
    if isinstance(data, dict) and len(data) > MAX_ENTRIES:
        raise ValueError(f"it has over {MAX_ENTRIES} entries")
    return data


class Body(BaseModel):
    """A JSON object in a request. Null stands for a field's default.

    A field that it lacks is ignored, unless that is known to change the reply.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    UNSUPPORTED: ClassVar[dict[str, str]] = {}  # fields that would change the reply, and advice

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, data: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, dict):
            return data
        limit_entries(data)
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for name, value in data.items():
            if name in known or value is None or value in EMPTY_VALUES:
                continue
            if name in cls.UNSUPPORTED:
                if value:
                    raise _field_error(name, f"it is not supported; {cls.UNSUPPORTED[name]}")
            elif name not in LABELS:
                if info.context and info.context["strict"]:
                    raise _field_error(name, "this field is unknown, and api.strict is set")
                _log_once(name)
        return {name: value for name, value in data.items() if not cls.is_unset(name, value)}

    @classmethod
    def is_unset(cls, name: str, value: Any) -> bool:
        return value is None


BodyT = TypeVar("BodyT", bound=Body)


def parse(body_type: type[BodyT], content: bytes | Json, *, strict: bool = False) -> BodyT:
    """Validate a request's body, or raise a 400 that names the field at fault.

    With `strict`, an unknown field is such a fault. Call it off the event loop.
    """
    context = {"strict": strict}
    try:
        if isinstance(content, dict):
            return body_type.model_validate(content, context=context)
        check_size(content)
        return body_type.model_validate_json(content.removeprefix(codecs.BOM_UTF8), context=context)
    except ValidationError as invalid:
        errors = invalid.errors(include_input=False)
    # Of a union's branches, the one that got furthest says the most.
    error = max(errors, key=lambda each: (len(each["loc"]), not each["type"].endswith("_type")))
    keys = map(str, error["loc"])
    path = [key[:64] for key in keys if not _is_union_branch(key)]
    if error["type"] == "field":
        path.append(error["ctx"]["name"])
    reason = error["msg"].removeprefix("Value error, ")
    if "recursion limit" in reason:
        reason = f"it is nested over {MAX_NESTING} deep"
    raise ApiError(f"{'.'.join(path) or 'body'}: {reason[:300]}", path[0] if path else None)


def _is_union_branch(key: str) -> bool:
    """Whether a key in an error's path is pydantic's name for a type, and not a field's."""
    return key in ("str", "constrained-str") or "[" in key or key[:1].isupper()


def _field_error(name: str, reason: str) -> PydanticCustomError:
    return PydanticCustomError("field", "{reason}", {"reason": reason, "name": name[:64]})


def _log_once(name: str) -> None:
    name = name[:64]
    if name not in _logged_names and len(_logged_names) < MAX_LOGGED_NAMES:
        _logged_names.add(name)
        log.warning("A request has the unknown field %r, which is ignored", name)
