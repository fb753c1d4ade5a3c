"""The error that a route raises, and its response in each protocol's form."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from starlette.responses import JSONResponse

ANTHROPIC_PATH = "/v1/messages"
HEADERS_BY_STATUS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}
ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    502: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        retry_after: int | None = None,
    ) -> None:
        """`param` names the request's field that is at fault. `retry_after` is in seconds."""
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code
        self.retry_after = retry_after

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def anthropic_body(self) -> dict[str, Any]:
        kind = ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def response(self, path: str = "") -> JSONResponse:
        """Answer in the form of the protocol that the request's `path` belongs to."""
        body = self.anthropic_body() if path.startswith(ANTHROPIC_PATH) else self.body()
        headers = HEADERS_BY_STATUS.get(self.status, {})
        if self.retry_after:
            headers = headers | {"retry-after": str(self.retry_after)}
        return JSONResponse(body, self.status, headers)


@contextmanager
def renaming_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Have an error in a translated request blame the field that the client sent."""
    try:
        yield
    except ApiError as error:
        if error.param is None or error.param not in names:
            raise
        name = names[error.param]
        message = re.sub(rf"^{error.param}[\w.]*", name, str(error))
        raise ApiError(message, name, status=error.status, code=error.code) from None
