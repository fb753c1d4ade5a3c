"""Times contestants in turns, since machines drift within minutes."""

import asyncio
import contextlib
import random
import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from conf.errors import UserError
from pipeline.bench.servers.contestants import Contestant
from pipeline.bench.servers.schedule import Cell
from pipeline.progress import ProgressBar
from pipeline.traffic.http_client import RefusedError, TimedReply
from pipeline.traffic.request_log import LoggedRequest, OnSkip


@dataclass(frozen=True)
class Heat:
    """One contestant's turn at some requests, all sent at once."""

    timings: list[TimedReply]
    seconds: float
    counts: Counter[str]
    peak_bytes: int | None


async def interleave(
    contestants: Sequence[Contestant], cell: Cell, skip: OnSkip
) -> dict[str, list[Heat]]:
    """Each heat goes to everyone, in a new order each time."""
    able = [each for each in contestants if each.batches or cell.clients == 1]
    heats: dict[str, list[Heat]] = {contestant.name: [] for contestant in able}
    rng, title = random.Random(0), f"Timing {cell.clients} at a time at {cell.temperature:g}"
    with ProgressBar(title, sum(map(len, cell.heats))) as bar:
        for requests in cell.heats:
            try:
                order = rng.sample(able, len(able))
                results = {each.name: await _heat(each, requests) for each in order}
            except RefusedError as reason:
                skip(", ".join(request.where for request in requests), reason)
            else:
                for name, result in results.items():
                    heats[name].append(result)
            bar.advance(len(requests))
    for name, own in heats.items():
        if sum(any(timed.decoded for timed in heat.timings) for heat in own) < 2:
            raise UserError(
                f"fewer than two eval requests got a reply from {name} long enough to time"
            )
    return heats


async def _heat(contestant: Contestant, requests: list[LoggedRequest]) -> Heat:
    pid, before = await contestant.pid(), await contestant.counts()
    if pid:
        with contextlib.suppress(OSError):  # then the peak is that of the process's whole life
            Path(f"/proc/{pid}/clear_refs").write_text("5")
    start = time.perf_counter()
    # Waits for all, so that none runs on into the next turn.
    results = await asyncio.gather(*map(contestant.run, requests), return_exceptions=True)
    seconds, timings = time.perf_counter() - start, []
    for result in results:
        if isinstance(result, BaseException):
            raise result
        timings.append(result)
    return Heat(timings, seconds, await contestant.counts() - before, pid and _peak_bytes(pid))


def _peak_bytes(pid: int) -> int | None:
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else None
