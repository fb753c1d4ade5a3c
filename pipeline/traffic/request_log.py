"""Turns a log's records into requests, whichever of the usual formats it has."""

import hashlib
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from conf.errors import UserError
from pipeline.traffic import log_reader

log = logging.getLogger(__name__)

# Logs hold all sorts of keys. These decide what the model writes.
KEPT = ("messages", "prompt", "max_tokens", "max_completion_tokens", "temperature", "top_p", "stop")
SHAREGPT_ROLES = {"human": "user", **dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")}
DEFAULT_MAX_TOKENS = 256
SKIPS_NAMED = 10

OnSkip = Callable[[str, object], None]  # takes where a request was, and why it is left out


@dataclass(frozen=True)
class LoggedRequest:
    where: str  # such as "line 7"
    body: dict[str, Any]
    place: str = ""  # a digest of the log's requests up to and including this one

    @property
    def route(self) -> str:
        return "/v1/chat/completions" if "messages" in self.body else "/v1/completions"


class RequestLog:
    """Reads the file afresh each time, so memory does not grow with it."""

    def __init__(self, key: str, name: str | None, limit: int | None, follow: bool = False) -> None:
        if name is None:
            raise UserError(f"{key}=FILE is needed: a log with one JSON request on each line")
        self.path, self._follow = Path(name).expanduser().absolute(), follow
        self.skipped = 0
        if not self.path.is_file():
            raise UserError(f"{key}: {name} is not a file")
        if follow:
            log_reader.check_followable(self.path)
        self._unread = self._read(self.skip)
        self.count = sum(1 for _ in islice(takewhile(bool, self._unread), limit))
        if not self.count and (self.skipped or not follow):
            raise UserError(f"{key}: {name} holds no usable request")

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[LoggedRequest]:
        return islice(filter(None, takewhile(bool, self._read(lambda *_: None))), self.count)

    def arrivals(self) -> Iterator[LoggedRequest | None]:
        """The requests after those counted, for ever. None means that there is no more yet."""
        while True:
            yield from self._unread
            self._unread = self._read(self.skip)  # the log has been rotated

    def skip(self, where: str, reason: object) -> None:
        self.skipped += 1
        if self.skipped <= SKIPS_NAMED:
            log.warning("Skipped %s of %s: %s", where, self.path.name, reason)

    def _read(self, skip: OnSkip) -> Iterator[LoggedRequest | None]:
        return _requests(
            (log_reader.growing if self._follow else log_reader.records)(self.path), skip
        )


def _requests(
    records: Iterable[log_reader.Record | None], skip: OnSkip
) -> Iterator[LoggedRequest | None]:
    place = ""
    for record in records:
        if record is None:
            yield None
            continue
        try:
            body = _request(record[1])
        except ValueError as reason:
            skip(record[0], reason)
            continue
        place = hashlib.sha256(f"{place}{body!a}".encode()).hexdigest()[:24]
        yield LoggedRequest(record[0], body, place)


def _request(record: Any) -> dict[str, Any]:
    if isinstance(record, ValueError):
        raise record
    if not isinstance(record, dict):
        raise ValueError("not a JSON object")
    if isinstance(record.get("body"), dict):  # OpenAI's batch format
        record = record["body"]
    elif "custom_id" in record and ("response" in record or "error" in record):
        raise ValueError("a batch's output holds no request; give its input file")
    elif isinstance(turns := record.get("turns"), list):  # Spec-Bench: later ones need answers
        record = record | {"messages": [{"role": "user", "content": turn} for turn in turns[:1]]}
    body = {key: record[key] for key in KEPT if record.get(key) is not None}
    if isinstance(turns := body.get("messages", record.get("conversations")), list):
        body.pop("prompt", None)
        messages = body["messages"] = [_message(message) for message in turns]
        # Drafters learn what the served model writes, so a logged answer is written again.
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
    if not body.get("messages") and not body.get("prompt"):
        raise ValueError("it has no messages and no prompt")
    limit = body.pop("max_completion_tokens", body.get("max_tokens", DEFAULT_MAX_TOKENS))
    if not (whole := re.fullmatch(r"(\d+)(\.0*)?", str(limit).strip())):
        raise ValueError("max_tokens is not a whole number")
    return body | {"max_tokens": int(whole[1])}


def _message(message: Any) -> dict[str, Any]:
    if isinstance(message, dict) and "role" not in message:  # ShareGPT
        message = {"role": message.get("from"), "content": message.get("value")}
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError("a message has no role")
    role = message["role"].strip().lower()
    kept = {key: message[key] for key in ("content", "name") if key in message}
    if isinstance(kept.get("content"), list):  # parts may carry marks such as cache_control
        kept["content"] = [
            {"type": "text", "text": part["text"]}
            if isinstance(part, dict) and "text" in part
            else part
            for part in kept["content"]
        ]
    return {"role": SHAREGPT_ROLES.get(role, role), **kept}
