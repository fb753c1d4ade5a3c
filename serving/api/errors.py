"""Errors in OpenAI's form."""

from typing import Any

from starlette.responses import JSONResponse

HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self._param, self._code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {
            "error": {"message": str(self), "type": kind, "param": self._param, "code": self._code}
        }

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, HEADERS.get(self.status))
