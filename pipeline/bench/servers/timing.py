"""Times every contestant on the rounds of one cell."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from conf.errors import UserError
from pipeline.bench.harness import Measurement, interleave
from pipeline.bench.memory import peak_bytes, reset_peak
from pipeline.bench.servers.contestants import Contestant
from pipeline.bench.servers.schedule import Cell
from pipeline.progress import ProgressBar
from pipeline.traffic.http_client import RefusedError, TimedReply
from pipeline.traffic.request_log import LoggedRequest, OnSkip


@dataclass(frozen=True)
class RoundResult:
    """How one contestant served some requests that were sent at once."""

    replies: list[TimedReply]
    seconds: float
    counts: Counter[str]  # what they added to its engine's totals
    peak_bytes: int  # 0 if unknown

    @property
    def decoding(self) -> Measurement:
        """What its clients saw after their first tokens."""
        tokens = sum(reply.decoded for reply in self.replies)
        return Measurement(tokens, sum(reply.decode_seconds for reply in self.replies))

    @property
    def throughput(self) -> Measurement:
        """All of its tokens, over all of its time."""
        return Measurement(sum(reply.tokens for reply in self.replies), self.seconds)


async def time_cell(
    contestants: Sequence[Contestant], cell: Cell, on_skip: OnSkip
) -> dict[str, list[RoundResult]]:
    """Return each contestant's rounds, by its name. A round that any refuses is dropped for all."""
    eligible = [each for each in contestants if each.can_batch or cell.clients == 1]
    results: dict[str, list[RoundResult]] = {contestant.name: [] for contestant in eligible}
    title = f"Timing {cell.clients} at a time at {cell.temperature:g}"
    with ProgressBar(title, sum(map(len, cell.rounds))) as bar:
        for requests, order in interleave(eligible, cell.rounds):
            try:
                timed = {each.name: await _time_round(each, requests) for each in order}
            except RefusedError as reason:
                on_skip(", ".join(request.where for request in requests), reason)
            else:
                for name, result in timed.items():
                    results[name].append(result)
            bar.advance(len(requests))
    for name, rounds in results.items():
        if sum(result.decoding.tokens > 0 for result in rounds) < 2:
            raise UserError(
                f"fewer than two eval requests got a reply from {name} long enough to time"
            )
    return results


async def _time_round(contestant: Contestant, requests: list[LoggedRequest]) -> RoundResult:
    pid = await contestant.pid()
    counts_before = await contestant.counts()
    if pid:
        reset_peak(pid)
    started_at = time.perf_counter()
    # Wait for all even if one fails, so that none runs on into the next contestant's turn.
    outcomes = await asyncio.gather(*map(contestant.run, requests), return_exceptions=True)
    seconds = time.perf_counter() - started_at
    replies = []
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
        replies.append(outcome)
    counts = await contestant.counts() - counts_before
    return RoundResult(replies, seconds, counts, peak_bytes(pid) if pid else 0)
