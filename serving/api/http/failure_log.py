"""Logs a failed request with its id and its cause, and never with a prompt or a key."""

import logging
import re

from starlette.types import Scope

from serving.api.errors import ApiError

log = logging.getLogger(__name__)

# The messages of these statuses are the server's own. Any other may quote the request.
OWN_MESSAGES = (401, 403, 408, 409, 413, 429, 503)


def log_failure(scope: Scope, error: ApiError) -> None:
    route = getattr(scope.get("route"), "path", "an unknown route")
    level = logging.WARNING if error.status >= 500 else logging.INFO
    request = f"Request {scope['request_id']}" if "request_id" in scope else "A request"
    log.log(level, "%s to %s got %d: %s", request, route, error.status, _cause(error))


def _cause(error: ApiError) -> str:
    if error.status in OWN_MESSAGES:
        return str(error)
    if error.status == 500:
        error_type = re.match(r"\w+(?=[:(])", str(error))
        return error_type[0] if error_type else "the engine failed"
    if error.status == 400:
        return error.code or f"invalid {error.param or 'body'!r}"
    return error.code or "no such route"
