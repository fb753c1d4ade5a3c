"""What HTTP, Ray and tracing cost: a server and a bare engine take the same requests in turn.

    python -m pipeline.bench.system.overhead REQUESTS.jsonl [COUNT]

The tuner is off, so that both make the very same passes. The server's processes are suspended
during the bare engine's turns, so that their background work is charged to the server alone.
"""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace

from conf.errors import UserError
from conf.schema import Config
from pipeline.bench.cli import BenchmarkParser, at_least, run_as_script
from pipeline.bench.harness import Measurement, TextMatch, interleave
from pipeline.bench.model import BenchModel, with_cache_tokens
from pipeline.bench.stats import Interval, format_range, speed_up
from pipeline.bench.system.server_process import ServerProcess, suspended
from pipeline.bench.workload import Body, read_bodies, route_of
from pipeline.traffic.http_client import connect, stream
from serving.llm import LLM

DEFAULTS = ("draft.max_rows=8", "draft.tune=false", "train.enabled=false")


def run(config: Config, settings: Sequence[str], file: str, *, count: int) -> None:
    bodies = read_bodies(file, 2 * count)
    if len(bodies) < count + 2:
        raise UserError(f"{file} has too few requests for a COUNT of {count}")
    bare_config = replace(config, engine=replace(config.engine, stream_ms=0))
    model = BenchModel(with_cache_tokens(bare_config, 2048))
    bare = model.llm(config.draft)
    with ServerProcess(settings) as server:
        server.wait_until_ready()
        for speculation, part in ((False, bodies[:count]), (True, bodies[count:])):
            part = [body | {"temperature": 0, "speculation": speculation} for body in part]
            ratio = format_range(asyncio.run(compare(model, bare, server, part)), digits=3)
            print(f"speculation {speculation}: {ratio} of the bare engine's speed")
        # Otherwise the server would not have paid for tracing.
        server.wait_until(lambda: server.status()["traces"]["stored"] == len(bodies), "the traces")


async def compare(
    model: BenchModel, bare: LLM, server: ServerProcess, bodies: Sequence[Body]
) -> Interval:
    """Return the server's speed over the bare engine's, from a request's start to its end."""
    measured: dict[str, list[Measurement]] = {"server": [], "bare": []}
    texts: dict[str, list[str]] = {"server": [], "bare": []}
    async with connect(server.url) as client:
        for body, order in interleave(list(measured), bodies):
            for name in order:
                with suspended([server] if name == "bare" else []):
                    started_at = time.perf_counter()
                    if name == "bare":
                        (output,) = bare.run(*model.requests([body], stream=True))
                        text, tokens = output.text, len(output.tokens)
                    else:
                        reply = await stream(client, route_of(body), body)
                        text, tokens = reply.text, reply.tokens
                    measured[name].append(Measurement(tokens, time.perf_counter() - started_at))
                texts[name].append(text)
    TextMatch.of(texts["server"], texts["bare"]).require_all("server")
    return speed_up(measured["server"], measured["bare"])


def main(argv: Sequence[str] | None = None) -> None:
    parser = BenchmarkParser(__doc__)
    parser.add_argument("file", metavar="REQUESTS.jsonl")
    parser.add_argument(
        "count",
        type=at_least(2),
        nargs="?",
        default=24,
        metavar="COUNT",
        help="requests without speculation, and as many with it",
    )
    options, settings, config = parser.parse_with_config(argv, DEFAULTS)
    run(config, settings, options.file, count=options.count)


if __name__ == "__main__":
    run_as_script(main)
