"""The chunks that a front end streams for each second of its processor time.

    python -m pipeline.bench.cluster.front_ends

Real front ends, each in its own process, share a port and a real controller. A stub replica sends
each open chat completion a token every step. Only the model's tokenizer is used, and Ray is not.
The set-ups take turns, and each keeps the same number of streams open on every front end.
"""

import asyncio
import json
import multiprocessing
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from multiprocessing.synchronize import Event
from types import SimpleNamespace
from typing import NamedTuple, cast

import psutil

from actors import private_tcp
from actors.front_ends.controller import Controller
from actors.front_ends.server import FrontEndSetup, serve_front_end
from conf.errors import UserError
from conf.schema import ApiConfig
from pipeline.bench.cli import BenchmarkParser, at_least, positive_number, run_as_script
from pipeline.bench.cluster.stub_replica import TEXT, StubReplica
from pipeline.bench.harness import Measurement, interleave
from pipeline.bench.stats import format_range, speed_up, tokens_per_second
from pipeline.bench.system.server_process import cpu_seconds
from pipeline.launch.model import open_model
from pipeline.launch.port import reserve_port
from serving.api.engine_client import EngineClient
from serving.api.served_model import ServedModel

HOST = "127.0.0.1"
STEP_SECONDS = 0.02
PROMPT = "Summarise the following report in a few sentences. " * 8


class Cluster(NamedTuple):
    port: int
    front_ends: list[psutil.Process]


async def run(
    model: ServedModel, *, streams: int, tokens: int, rounds: int, seconds: float
) -> None:
    async with _cluster(model, 1) as one, _cluster(model, 2) as two:
        clusters = {"one": one, "two": two}
        results: dict[str, list[Measurement]] = {name: [] for name in clusters}
        for number, names in interleave(list(clusters), range(rounds + 1)):
            for name in names:
                measurement = await _measure(clusters[name], streams, tokens, seconds)
                if number:  # the first round warms up
                    results[name].append(measurement)
    for name, measurements in results.items():
        print(f"{name}: {tokens_per_second(measurements):.0f} chunks a CPU second")
    print(f"two against one: {format_range(speed_up(results['two'], results['one']))}")


@asynccontextmanager
async def _cluster(model: ServedModel, count: int) -> AsyncIterator[Cluster]:
    replica, api = StubReplica(STEP_SECONDS), ApiConfig(max_queue=1 << 20)
    engine = cast(EngineClient, SimpleNamespace(unavailable_reason=None))  # nothing else is asked
    controller = Controller(engine, replica.route, None, api.max_queue, count)
    stepping = asyncio.create_task(replica.run())
    with reserve_port(HOST, 0) as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        port = reserved.getsockname()[1]
        async with private_tcp.listen(HOST, controller.serve) as address:
            setup = FrontEndSetup(model, api, None, HOST, port, address)
            spawn = multiprocessing.get_context("spawn")
            listening = [spawn.Event() for _ in range(count)]
            processes = [spawn.Process(target=_front_end, args=[setup, own]) for own in listening]
            try:
                for process in processes:
                    # This waits for the process's imports, and heartbeats must go on meanwhile.
                    await asyncio.to_thread(process.start)
                while not all(own.is_set() for own in listening):
                    if not all(process.is_alive() for process in processes):
                        raise UserError("a front end could not start")
                    await asyncio.sleep(0.1)
                yield Cluster(port, [psutil.Process(process.pid) for process in processes])
            finally:
                stepping.cancel()
                for process in processes:
                    process.kill()
                    process.join()


def _front_end(setup: FrontEndSetup, listening: Event) -> None:
    async def serve() -> None:
        async with serve_front_end(setup, HOST) as client:
            listening.set()
            await client.given_up.wait()

    asyncio.run(serve())


async def _measure(cluster: Cluster, streams: int, tokens: int, seconds: float) -> Measurement:
    """Keep the streams open for a time, and return their chunks and the front ends' CPU seconds."""
    deadline = asyncio.get_running_loop().time() + seconds

    async def client() -> int:
        chunks = await _stream(cluster.port, tokens)
        while asyncio.get_running_loop().time() < deadline:
            chunks += await _stream(cluster.port, tokens)
        return chunks

    before = sum(map(cpu_seconds, cluster.front_ends))
    chunks = await asyncio.gather(*(client() for _ in range(streams * len(cluster.front_ends))))
    return Measurement(sum(chunks), sum(map(cpu_seconds, cluster.front_ends)) - before)


async def _stream(port: int, tokens: int) -> int:
    """Read one reply on a bare socket, which leaves the cores to the front ends."""
    messages = [{"role": "user", "content": PROMPT}]
    body = json.dumps({"messages": messages, "max_tokens": tokens, "stream": True})
    reader, writer = await asyncio.open_connection(HOST, port)
    with closing(writer):
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        reply = await reader.read()
    chunks = reply.count(f'"{TEXT}"'.encode())
    if chunks != tokens:
        raise UserError(f"a reply had {chunks} of its {tokens} chunks: {reply[:300]!r}")
    return chunks


def main(argv: Sequence[str] | None = None) -> None:
    parser = BenchmarkParser(__doc__)
    parser.add_argument("--streams", type=at_least(1), default=64, help="for each front end")
    parser.add_argument("--tokens", type=at_least(1), default=128, help="and chunks, in a reply")
    parser.add_argument("--rounds", type=at_least(2), default=4)
    parser.add_argument("--seconds", type=positive_number, default=2, help="at least, in a round")
    options, _, config = parser.parse_with_config(argv)
    asyncio.run(run(open_model(config).served, **vars(options)))


if __name__ == "__main__":
    run_as_script(main)
