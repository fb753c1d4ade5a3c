"""Turns a log's records into requests, whichever of the usual formats it has."""

import hashlib
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from conf.errors import UserError
from pipeline.traffic.log_reader import Record, check_followable, follow_records, read_records

log = logging.getLogger(__name__)

# Logs hold all sorts of fields. These decide what the model writes.
KEPT_FIELDS = (
    "messages",
    "prompt",
    "max_tokens",
    "max_completion_tokens",
    "temperature",
    "top_p",
    "stop",
)
SHAREGPT_ROLES = {"human": "user", **dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")}
DEFAULT_MAX_TOKENS = 256
MAX_SKIP_WARNINGS = 10

OnSkip = Callable[[str, object], None]  # takes where a request was, and why it is left out


@dataclass(frozen=True)
class LoggedRequest:
    where: str  # such as "line 7"
    body: dict[str, Any]
    # Of the log's bodies up to and including this one. Homes store these, so a change to the
    # fields of a body, or to their order, makes `learn` start every log again.
    digest: str = ""

    @property
    def route(self) -> str:
        return "/v1/chat/completions" if "messages" in self.body else "/v1/completions"


class RequestLog:
    """The usable requests in a file. Each iteration reads it afresh, so memory stays bounded."""

    def __init__(self, key: str, name: str | None, limit: int | None, follow: bool = False) -> None:
        """Check the file that the config key `key` names, and count up to `limit` requests."""
        if name is None:
            raise UserError(f"{key}=FILE is needed: a log with one JSON request on each line")
        self.path = Path(name).expanduser().absolute()
        if not self.path.is_file():
            raise UserError(f"{key}: {name} is not a file")
        if follow:
            check_followable(self.path)
        self.skipped = 0
        self._follow = follow
        self._uncounted = self._read(self.skip)
        self._count = sum(1 for _ in islice(available_now(self._uncounted), limit))
        if not self._count and (self.skipped or not follow):
            raise UserError(f"{key}: {name} holds no usable request")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[LoggedRequest]:
        requests = self._read(on_skip=lambda *_: None)  # they were reported during the count
        return islice(available_now(requests), self._count)

    def arrivals(self) -> Iterator[LoggedRequest | None]:
        """Yield the requests after those counted, for ever, and None while there is no new one."""
        while True:
            yield from self._uncounted
            self._uncounted = self._read(self.skip)  # the log has been rotated

    def skip(self, where: str, reason: object) -> None:
        """Count a request that is left out, and warn of the first few."""
        self.skipped += 1
        if self.skipped <= MAX_SKIP_WARNINGS:
            log.warning("Skipped %s of %s: %s", where, self.path.name, reason)

    def _read(self, on_skip: OnSkip) -> Iterator[LoggedRequest | None]:
        records = follow_records(self.path) if self._follow else read_records(self.path)
        digest = ""
        for record in records:
            if record is None:
                yield None
                continue
            try:
                body = _request_body(record)
            except ValueError as reason:
                on_skip(record.where, reason)
                continue
            digest = hashlib.sha256(f"{digest}{body!a}".encode()).hexdigest()[:24]
            yield LoggedRequest(record.where, body, digest)


def available_now(requests: Iterable[LoggedRequest | None]) -> Iterator[LoggedRequest]:
    """Yield the requests up to the first None."""
    for request in requests:
        if request is None:
            return
        yield request


def _request_body(record: Record) -> dict[str, Any]:
    """Return the body to send for a record, or raise a ValueError that says why there is none."""
    entry = _unwrap(record)
    body = {key: entry[key] for key in KEPT_FIELDS if entry.get(key) is not None}
    turns = body.get("messages", entry.get("conversations"))
    if isinstance(turns, list):
        messages = [_message(turn) for turn in turns]
        # Drafters learn what the served model writes, so a logged answer is generated again.
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        body.pop("prompt", None)
        body["messages"] = messages
    if not body.get("messages") and not body.get("prompt"):
        raise ValueError("it has no messages and no prompt")
    max_tokens = body.pop("max_completion_tokens", body.get("max_tokens", DEFAULT_MAX_TOKENS))
    whole_number = re.fullmatch(r"(\d+)(\.0*)?", str(max_tokens).strip())
    if not whole_number:
        raise ValueError("max_tokens is not a whole number")
    body["max_tokens"] = int(whole_number[1])
    return body


def _unwrap(record: Record) -> dict[str, Any]:
    """Return the object that has the request's fields."""
    if record.error:
        raise ValueError(record.error)
    entry = record.value
    if not isinstance(entry, dict):
        raise ValueError("not a JSON object")
    if isinstance(entry.get("body"), dict):  # OpenAI's batch input
        return entry["body"]
    if "custom_id" in entry and ("response" in entry or "error" in entry):
        raise ValueError("a batch's output holds no request; give its input file")
    if isinstance(entry.get("turns"), list):  # Spec-Bench, whose later turns would need answers
        messages = [{"role": "user", "content": turn} for turn in entry["turns"][:1]]
        return entry | {"messages": messages}
    return entry


def _message(turn: object) -> dict[str, Any]:
    if isinstance(turn, dict) and "role" not in turn:  # ShareGPT
        turn = {"role": turn.get("from"), "content": turn.get("value")}
    if not isinstance(turn, dict) or not isinstance(turn.get("role"), str):
        raise ValueError("a message has no role")
    role = turn["role"].strip().lower()
    message = {"role": SHAREGPT_ROLES.get(role, role)}
    message |= {key: turn[key] for key in ("content", "name") if key in turn}
    if isinstance(message.get("content"), list):
        message["content"] = [_content_part(part) for part in message["content"]]
    return message


def _content_part(part: object) -> object:
    """Drop the marks, such as cache_control, that a text part may carry."""
    if isinstance(part, dict) and "text" in part:
        return {"type": "text", "text": part["text"]}
    return part
