"""Which logged requests a benchmark may use."""

from collections.abc import Iterable, Iterator

from conf.errors import UserError
from pipeline.bench.servers.contestants import as_engine_request
from pipeline.traffic.request_log import LoggedRequest, OnSkip
from serving.api.errors import ApiError
from serving.api.served_model import ServedModel
from serving.core.request import Request


def unseen(
    exam: list[LoggedRequest], lessons: Iterable[LoggedRequest], skip: OnSkip
) -> list[LoggedRequest]:
    def question(request: LoggedRequest) -> str:
        return repr(request.body.get("messages") or request.body["prompt"])

    asked = {question(request) for request in exam}
    seen = {text for request in lessons if (text := question(request)) in asked}
    for request in exam:
        if question(request) in seen:
            skip(request.where, "it is also in the learning traffic")
    if len(asked - seen) < 2:
        raise UserError("eval needs at least two requests that are not in the learning traffic")
    return [request for request in exam if question(request) not in seen]


def servable(
    logged: Iterable[LoggedRequest], model: ServedModel, skip: OnSkip
) -> Iterator[tuple[LoggedRequest, Request]]:
    for each in logged:
        try:
            yield each, as_engine_request(each, model)
        except ApiError as reason:
            skip(each.where, reason)
