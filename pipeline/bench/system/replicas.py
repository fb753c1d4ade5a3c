"""Two replicas behind one endpoint, against two servers that know nothing of each other.

python -m pipeline.bench.system.replicas REQUESTS.jsonl [HEATS]

Each engine has one thread and four clients, and decodes plainly, so both sides do the same work.
Traces are stored. The sides take turns, and one's processes are stopped during the other's.
"""

import asyncio
import sys
import tempfile
import time
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

import numpy as np
import psutil

from pipeline.bench.model import bodies
from pipeline.bench.servers.figures import speed_up
from pipeline.bench.system.overhead import stopped
from pipeline.traffic.http_client import connect, stream
from tests.support.models import DEFAULT
from tests.support.servers import Server, alive, wait_for

CLIENTS, HEAT = 8, 32
PATIENT = {"RAY_health_check_failure_threshold": "1000"}


async def throughput(servers, heat):
    """Tokens and seconds."""
    requests, start = iter(heat), time.perf_counter()

    async def one_client(client):
        return sum([(await stream(client, "/v1/chat/completions", b)).tokens for b in requests])

    async with AsyncExitStack() as open_:
        clients = [await open_.enter_async_context(connect(server.url)) for server in servers]
        tokens = await asyncio.gather(*map(one_client, clients * (CLIENTS // len(clients))))
    return sum(tokens), time.perf_counter() - start


def family(servers):
    return [p for s in servers for p in (psutil.Process(s.process.pid), *alive(s.children()))]


def main(file, heats=5):
    traffic = [body | {"temperature": 0} for body in bodies(file, int(heats) * HEAT)]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as open_:

        def server(name, *options):
            options = ["engine.threads=1", "method=plain", "engine.stuck_seconds=900", *options]
            return Server(DEFAULT, Path(folder, name), *options, env=PATIENT)

        sides = [server("both", "placement.replicas=2")], [server("one"), server("other")]
        for each in (*sides[0], *sides[1]):
            open_.enter_context(each)
            wait_for(lambda s=each: s.status()["trainer"]["state"] == "off", 120, "the trainer")
        totals, endpoint = ([], []), psutil.Process(sides[0][0].process.pid)
        before = sum(endpoint.cpu_times()[:2])
        for number in range(int(heats)):
            for side in (0, 1)[:: (-1) ** number]:
                with stopped(family(sides[1 - side])):
                    time.sleep(2)  # for this side's timers, which all fire as it wakes
                    heat = traffic[number * HEAT : (number + 1) * HEAT]
                    totals[side].append(asyncio.run(throughput(sides[side], heat)))
            print([f"{tokens / seconds:.1f}" for *_, (tokens, seconds) in totals], flush=True)
        tokens, seconds = np.sum(totals[0], 0)[0], sum(endpoint.cpu_times()[:2]) - before
        print(f"The endpoint streamed {tokens / seconds:.0f} tokens for each second on a core")
        line = "{ratio:.3f} ({low:.3f}-{high:.3f}) of the two servers' throughput"
        print(line.format(**speed_up(*map(np.array, totals))))


if __name__ == "__main__":
    main(*sys.argv[1:])
