"""The requests in a log, with their replies if it has them."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from conf.errors import UserError
from pipeline.traffic import release_digest
from pipeline.traffic.batch_output import BatchOutput
from pipeline.traffic.log_reader import check_followable, follow_records, read_records
from pipeline.traffic.mapping import map_record
from serving.api.intake.replies import LoggedReply
from serving.api.intake.requests import OnIgnored

log = logging.getLogger(__name__)

MAX_SKIP_WARNINGS = 10
MAX_CAUSES = 20  # that are counted apart
OTHER_CAUSES = "other causes"

OnSkip = Callable[[str, object], None]  # takes where a request was, and why it is left out


@dataclass(frozen=True)
class LoggedRequest:
    where: str  # such as "line 7"
    body: dict[str, Any]  # of a chat completion, or of a completion
    # Of the log's prompts up to and including this one. Homes store these, so a change to what
    # goes into them makes `learn` start every log again.
    digest: str = ""
    release_digest: str = ""  # the same, as release 0.1 stored it
    reply: LoggedReply | None = None

    @property
    def route(self) -> str:
        return "/v1/chat/completions" if "messages" in self.body else "/v1/completions"


class RequestLog:
    """The usable requests in a file. Each iteration reads it afresh, so memory stays bounded."""

    def __init__(
        self,
        key: str,
        name: str | None,
        limit: int | None,
        follow: bool = False,
        batch_output: str | None = None,
    ) -> None:
        """Check the file that the config key `key` names, and count up to `limit` requests."""
        if name is None:
            raise UserError(f"{key}=FILE is needed: a log with one JSON request on each line")
        self.path = Path(name).expanduser().absolute()
        if not self.path.is_file():
            raise UserError(f"{key}: {name} is not a file")
        if follow:
            check_followable(self.path)
        self.with_replies = 0  # of the requests that were counted
        self._skips = Counter[str]()  # by cause
        self._ignored = Counter[str]()  # by field and cause
        self._follow = follow
        self._batch_output = BatchOutput(batch_output, self.skip) if batch_output else None
        self._uncounted = self._read(self.skip, self._ignore)
        self._count = 0
        for request in islice(available_now(self._uncounted), limit):
            self._count += 1
            self.with_replies += request.reply is not None
        if not self._count and (self.skipped or not follow):
            raise UserError(f"{key}: {name} holds no usable request")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[LoggedRequest]:
        requests = self._read(lambda *_: None, lambda *_: None)  # the count has reported those
        return islice(available_now(requests), self._count)

    @property
    def skipped(self) -> int:
        return self._skips.total()

    def arrivals(self) -> Iterator[LoggedRequest | None]:
        """Yield the requests after those counted, for ever, and None while there is no new one."""
        while True:
            yield from self._uncounted
            self._uncounted = self._read(self.skip, self._ignore)  # the log has been rotated

    def skip(self, where: str, reason: object) -> None:
        """Count a request that is left out, and warn of the first few."""
        _count(self._skips, str(reason))
        if self.skipped <= MAX_SKIP_WARNINGS:
            log.warning("Skipped %s of %s: %s", where, self.path.name, reason)

    def omissions(self) -> list[str]:
        """Return a line for each cause for which records, or fields of them, were left out."""
        lines = [f"  {count} skipped: {cause}" for cause, count in self._skips.most_common()]
        return lines + [
            f"  {count} without {cause}" for cause, count in self._ignored.most_common()
        ]

    def _ignore(self, name: str, reason: str) -> None:
        _count(self._ignored, f"{name[:64]!r}: {reason}")

    def _read(self, on_skip: OnSkip, on_ignored: OnIgnored) -> Iterator[LoggedRequest | None]:
        records = follow_records(self.path) if self._follow else read_records(self.path)
        digest = old_digest = ""
        for record in records:
            if record is None:
                yield None
                continue
            old_digest = release_digest.next_digest(old_digest, record.value)
            response = self._batch_output.response_to(record.value) if self._batch_output else None
            try:
                if record.error:
                    raise ValueError(record.error)
                body, reply = map_record(record.value, response, on_ignored)
            except (ValueError, RecursionError) as reason:
                on_skip(record.where, reason)
                continue
            prompt = body.get("messages") or body["prompt"]
            digest = hashlib.sha256(f"{digest}{prompt!a}".encode()).hexdigest()[:24]
            yield LoggedRequest(record.where, body, digest, old_digest, reply)


def available_now(requests: Iterable[LoggedRequest | None]) -> Iterator[LoggedRequest]:
    """Yield the requests up to the first None."""
    for request in requests:
        if request is None:
            return
        yield request


def _count(causes: Counter[str], cause: str) -> None:
    causes[cause if cause in causes or len(causes) < MAX_CAUSES else OTHER_CAUSES] += 1
