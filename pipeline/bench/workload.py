"""Chooses the logged requests that a benchmark may use, and turns them into the engine's."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from conf.errors import UserError
from pipeline.traffic.request_log import LoggedRequest, OnSkip, RequestLog
from serving.api.body import parse
from serving.api.errors import ApiError
from serving.api.openai.protocol import ChatCompletionRequest, CompletionRequest
from serving.api.openai.translate import translate
from serving.api.served_model import ServedModel
from serving.core.request import Request

Body = dict[str, Any]  # of an HTTP request


def read_bodies(file: str, limit: int | None = None) -> list[Body]:
    return [logged.body for logged in RequestLog("traffic", file, limit)]


def route_of(body: Body) -> str:
    return LoggedRequest("", body).route


def to_engine_request(body: Body, model: ServedModel) -> Request:
    """Translate a request as the endpoint would, or raise ApiError."""
    content = json.dumps(body).encode()
    if "messages" in body:
        return translate(parse(ChatCompletionRequest, content), model)[0]
    return translate(parse(CompletionRequest, content), model)[0]


def servable(
    requests: Iterable[LoggedRequest], model: ServedModel, on_skip: OnSkip
) -> Iterator[tuple[LoggedRequest, Request]]:
    """Yield each request that the endpoint would accept, with its translation."""
    for logged in requests:
        try:
            yield logged, to_engine_request(logged.body, model)
        except ApiError as reason:
            on_skip(logged.where, reason)


def unseen(
    eval_set: list[LoggedRequest], train_set: Iterable[LoggedRequest], on_skip: OnSkip
) -> list[LoggedRequest]:
    """Return the eval requests whose prompts are not also in the train set."""
    eval_prompts = {_prompt_of(request) for request in eval_set}
    leaked = eval_prompts.intersection(map(_prompt_of, train_set))
    for request in eval_set:
        if _prompt_of(request) in leaked:
            on_skip(request.where, "it is also in the learning traffic")
    if len(eval_prompts - leaked) < 2:
        raise UserError("eval needs at least two requests that are not in the learning traffic")
    return [request for request in eval_set if _prompt_of(request) not in leaked]


def _prompt_of(request: LoggedRequest) -> str:
    return repr(request.body.get("messages") or request.body["prompt"])
