"""Times running servers on the same greedy requests, each against the first and the last.

    python -m pipeline.bench.system.side_by_side EVAL.jsonl NAME,URL NAME,URL... [--requests 16]

Each request goes to every server, in a shuffled order. It shows what an export gains in the server
that loads it, and what a tap adds to the first token. A draftloop learns nothing from the requests.
"""

import argparse
import asyncio
import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace

from conf.schema import is_http_url
from pipeline.bench.cli import BenchmarkParser, at_least, run_as_script
from pipeline.bench.harness import TextMatch
from pipeline.bench.servers.contestants import WARM_UP, PeerServer
from pipeline.bench.servers.figures import loops
from pipeline.bench.servers.schedule import Cell
from pipeline.bench.servers.timing import RoundResult, time_cell
from pipeline.bench.stats import format_range, quartiles, speed_up, tokens_per_second
from pipeline.traffic.http_client import connect
from pipeline.traffic.request_log import RequestLog


async def run(servers: Sequence[tuple[str, str]], requests: RequestLog) -> None:
    rounds = [[replace(each, body=each.body | {"temperature": 0})] for each in requests]
    async with AsyncExitStack() as stack:
        contestants = []
        for name, url in servers:
            contestant = PeerServer(url, await stack.enter_async_context(connect(url)))
            await contestant.fetch_model_name()
            await contestant.run(WARM_UP)
            contestant.name = name
            contestants.append(contestant)
        results = await time_cell(contestants, Cell(1, 0, rounds, repeats=0), requests.skip)
    first, last = results[servers[0][0]], results[servers[-1][0]]
    print(f"{sum(map(loops, _texts(first)))} of {len(first)} replies loop.")
    for name, own in results.items():
        decoding = [each.decoding for each in own]
        ratio = speed_up(decoding, [each.decoding for each in first])
        lead = speed_up([each.decoding for each in last], decoding)
        delays = quartiles(
            1e3 * (ours.replies[0].first_token_seconds - theirs.replies[0].first_token_seconds)
            for ours, theirs in zip(own, first, strict=True)
        )
        print(
            f"{name}: {tokens_per_second(decoding):.1f} tokens a second,"
            f" {format_range(ratio)} times"
            f" the first; the last is {format_range(lead)} times this;"
            f" first token {format_range(delays, 1)} ms later;"
            f" same text {TextMatch.of(_texts(own), _texts(first)).same}"
        )


def _texts(rounds: Sequence[RoundResult]) -> list[str]:
    return [each.replies[0].text for each in rounds]


def _named_url(text: str) -> tuple[str, str]:
    name, _, url = text.partition(",")
    if not is_http_url(url):
        raise argparse.ArgumentTypeError(f"{text!r} is not like plain,http://127.0.0.1:8080")
    return name, url


def main(argv: Sequence[str] | None = None) -> None:
    parser = BenchmarkParser(__doc__)
    parser.add_argument("file", metavar="EVAL.jsonl")
    parser.add_argument("servers", metavar="NAME,URL", type=_named_url, nargs="+")
    parser.add_argument("--requests", type=at_least(2), default=16)
    options = parser.parse_args(argv)
    if len(dict(options.servers)) < len(options.servers):
        parser.error("two servers have the same name")
    logging.basicConfig(format="%(message)s")
    asyncio.run(run(options.servers, RequestLog("eval", options.file, options.requests)))


if __name__ == "__main__":
    run_as_script(main)
