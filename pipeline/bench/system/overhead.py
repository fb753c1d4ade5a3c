"""What HTTP, Ray and tracing cost: a server and a bare engine take the same requests in turn.

python -m pipeline.bench.system.overhead REQUESTS.jsonl [COUNT]

The tuner is off, so that both make the very same passes. The server's processes are stopped during
the bare engine's turns, so that their background work is charged to the server alone.
"""

import asyncio
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

from conf.schema import DraftConfig
from pipeline.bench.model import Subject, bodies
from pipeline.bench.servers.figures import speed_up
from pipeline.traffic.http_client import connect, stream
from tests.support.engines import CheckedLLM
from tests.support.models import DEFAULT
from tests.support.servers import Server, alive, wait_for


@contextmanager
def stopped(processes):
    try:
        for process in processes:
            process.suspend()
        yield
    finally:
        for process in processes:
            process.resume()


async def compare(subject, bare, server, traffic):
    family = [psutil.Process(server.process.pid), *alive(server.children())]

    async def served(body):
        timed = await stream(client, "/v1/chat/completions", body)
        return timed.text

    async def direct(body):
        return bare.run(subject.request(body | {"stream": True}))[0].text

    totals = {served: [], direct: []}
    async with connect(server.url) as client:
        for i, body in enumerate(traffic):
            texts = set()
            for run in [served, direct][:: (-1) ** i]:
                with stopped(family if run is direct else []):
                    start = time.perf_counter()
                    texts.add(await run(body))
                    totals[run].append((1, time.perf_counter() - start))
            assert len(texts) == 1
    return speed_up(*map(np.array, totals.values()))


def main(file, count=24):
    subject, count, draft = Subject(), int(count), DraftConfig(max_rows=8, tune=False)
    bare = CheckedLLM(subject.checkpoint, subject.vocabulary.decode, draft, on=subject.target)
    options = ["draft.max_rows=8", "draft.tune=false", "train.enabled=false"]
    traffic = bodies(file, 2 * count)
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(DEFAULT, Path(folder, "home"), *options) as server,
    ):
        wait_for(lambda: server.status()["trainer"]["state"] == "off", 60, "the trainer")
        for speculation, part in ((False, traffic[:count]), (True, traffic[count:])):
            part = [body | {"temperature": 0, "speculation": speculation} for body in part]
            found = asyncio.run(compare(subject, bare, server, part))
            line = "speculation {}: {ratio:.3f} ({low:.3f}-{high:.3f}) of the bare engine's speed"
            print(line.format(speculation, **found))
        assert server.status()["traces"]["stored"] == len(traffic)


if __name__ == "__main__":
    main(*sys.argv[1:])
