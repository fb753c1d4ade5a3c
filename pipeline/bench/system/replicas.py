"""Two replicas behind one endpoint, against two servers that know nothing of each other.

    python -m pipeline.bench.system.replicas REQUESTS.jsonl [ROUNDS]

Each engine has one thread and four clients, and decodes plainly, so both sides do the same work.
Traces are stored. The sides take turns, and one's processes are suspended during the other's.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack
from itertools import cycle, islice
from typing import NamedTuple

import httpx

from conf.errors import UserError
from pipeline.bench.cli import BenchmarkParser, at_least, run_as_script
from pipeline.bench.harness import Measurement, TextMatch, interleave
from pipeline.bench.stats import format_range, speed_up
from pipeline.bench.system.server_process import ServerProcess, cpu_seconds, suspended
from pipeline.bench.workload import Body, read_bodies, route_of
from pipeline.traffic.http_client import TimedReply, connect, stream

CLIENTS = 8
WAKE_SECONDS = 2  # for a side's timers, which all fire as it resumes
# Neither the server nor Ray may take a suspended process for a dead one.
DEFAULTS = ("engine.threads=1", "method=plain", "engine.stuck_seconds=900")
ENVIRONMENT = {"RAY_health_check_failure_threshold": "1000"}


class RoundResult(NamedTuple):
    throughput: Measurement
    texts: list[str]


def run(settings: Sequence[str], file: str, *, rounds: int, round_size: int) -> None:
    bodies = [body | {"temperature": 0} for body in read_bodies(file, rounds * round_size)]
    if len(bodies) <= (rounds - 1) * round_size:
        raise UserError(f"{file} has too few requests for {rounds} rounds of {round_size}")
    workloads = [bodies[start : start + round_size] for start in range(0, len(bodies), round_size)]
    with ExitStack() as stack:

        def start(*more_settings: str) -> ServerProcess:
            server = stack.enter_context(ServerProcess([*settings, *more_settings], ENVIRONMENT))
            server.wait_until_ready()
            return server

        replicated = start("placement.replicas=2")
        sides = {"replicas": [replicated], "servers": [start(), start()]}
        measured: dict[str, list[Measurement]] = {name: [] for name in sides}
        cpu_before = cpu_seconds(replicated.process)
        for workload, order in interleave(list(sides), workloads):
            texts = {}
            for name, other in zip(order, reversed(order), strict=True):
                with suspended(sides[other]):
                    time.sleep(WAKE_SECONDS)
                    throughput, texts[name] = asyncio.run(serve_round(sides[name], workload))
                measured[name].append(throughput)
            TextMatch.of(texts["replicas"], texts["servers"]).require_all("replicas")
            latest = [each[-1] for each in measured.values()]
            print([f"{tokens / seconds:.1f}" for tokens, seconds in latest], flush=True)
        endpoint_seconds = cpu_seconds(replicated.process) - cpu_before
    tokens = sum(each.tokens for each in measured["replicas"])
    print(f"The endpoint streamed {tokens / endpoint_seconds:.0f} tokens for each second on a core")
    if rounds > 1:  # one gives no interval
        ratio = speed_up(measured["replicas"], measured["servers"])
        print(f"{format_range(ratio, digits=3)} of the two servers' throughput")


async def serve_round(servers: Sequence[ServerProcess], bodies: Sequence[Body]) -> RoundResult:
    """Stream the requests to `CLIENTS` clients, which are divided among the servers."""
    pending = enumerate(bodies)
    replies: dict[int, TimedReply] = {}

    async def one_client(client: httpx.AsyncClient) -> None:
        for index, body in pending:
            replies[index] = await stream(client, route_of(body), body)

    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(connect(server.url)) for server in servers]
        started_at = time.perf_counter()
        await asyncio.gather(*map(one_client, islice(cycle(clients), CLIENTS)))
        seconds = time.perf_counter() - started_at
    tokens = sum(reply.tokens for reply in replies.values())
    return RoundResult(Measurement(tokens, seconds), [replies[i].text for i in sorted(replies)])


def main(argv: Sequence[str] | None = None) -> None:
    parser = BenchmarkParser(__doc__)
    parser.add_argument("file", metavar="REQUESTS.jsonl")
    parser.add_argument("rounds", type=at_least(1), nargs="?", default=5, metavar="ROUNDS")
    parser.add_argument("--round-size", type=at_least(1), default=32, help="in requests")
    options, settings, _ = parser.parse_with_config(argv, DEFAULTS)
    run(settings, options.file, rounds=options.rounds, round_size=options.round_size)


if __name__ == "__main__":
    run_as_script(main)
