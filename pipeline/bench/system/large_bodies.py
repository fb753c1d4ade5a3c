"""What the costliest bodies within the limits take: time, memory, and the delay of other streams.

    python -m pipeline.bench.system.large_bodies

A stream runs throughout, and sends each token at once. Its delay is its longest gap while a body is
being handled, less its median gap before. Memory is the growth of the HTTP process at its peak.
"""

import json
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from pipeline.bench.cli import BenchmarkParser, comma_separated, run_as_script
from pipeline.bench.memory import peak_bytes, reset_peak, resident_bytes
from pipeline.bench.system.server_process import ServerProcess
from serving.api.body import Json
from serving.api.http.json_limits import MAX_CONTAINERS, MAX_VALUES
from serving.api.openai.structured_output import MAX_SCHEMA_BYTES

DEFAULTS = ("model=HuggingFaceTB/SmolLM2-135M-Instruct", "engine.stream_ms=0")
STREAM = {"prompt": "a", "max_tokens": 100, "ignore_eos": True, "learn": False, "stream": True}
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
QUIET_SECONDS = 1


def bodies() -> Iterator[tuple[str, str, Json]]:
    """Yield each body, with its name and its route."""
    message = {"role": "user", "content": "a"}
    yield "tiny_messages", "/tokenize", {"messages": [message] * 450_000}
    yield "most_messages", CHAT, {"messages": [message] * (MAX_CONTAINERS - 2)}
    yield "most_ids", COMPLETE, {"prompt": [999] * (MAX_VALUES - 1)}
    yield "long_text", COMPLETE, {"prompt": "a b " * 3_900_000, "truncate_prompt_tokens": 8}
    yield "escapes", COMPLETE, {"prompt": '"' * 7_800_000}
    names = [f"p{number:05}" for number in range(MAX_SCHEMA_BYTES // 10 - 100)]
    properties = {name: {"type": "integer"} for name in names[: MAX_SCHEMA_BYTES // 45]}
    schemas = {
        "optional_properties": {"type": "object", "properties": properties},
        "optional_runs": {"properties": properties, "required": list(properties)[::400]},
        "required_properties": {"properties": properties, "required": list(properties)},
        "enum": {"enum": names},
        "any_of": {"anyOf": [{"properties": {name: {}}} for name in names[:7000]]},
        "patterns": {"anyOf": [{"pattern": f"^{name}[a-z]+$"} for name in names[:7000]]},
    }
    for name, schema in schemas.items():
        yield name, COMPLETE, {"prompt": "a", "max_tokens": 1, "guided_json": schema}
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}
    short = {"truncate_prompt_tokens": 8, "max_tokens": 1}
    yield "tool", CHAT, {"messages": [message], "tools": [tool]} | short


def run(settings: Sequence[str], only: Sequence[str] | None) -> None:
    with ServerProcess(settings) as server, ThreadPoolExecutor(1) as pool:
        server.wait_until_ready()
        gaps: list[tuple[float, float]] = []  # when each ended, and its length
        done = threading.Event()
        stream = pool.submit(_stream, server, gaps, done)
        try:
            for name, route, body in bodies():
                if not only or name in only:
                    print(f"{name}: {_measure(server, route, json.dumps(body).encode(), gaps)}")
        finally:
            done.set()
        stream.result()


def _measure(
    server: ServerProcess, route: str, content: bytes, gaps: list[tuple[float, float]]
) -> str:
    time.sleep(QUIET_SECONDS)
    server.wait_until(lambda: bool(gaps), "the stream")
    usual_gap = statistics.median(gap for _, gap in gaps)
    pid = server.process.pid
    reset_peak(pid)
    memory, started_at = resident_bytes(pid), time.monotonic()
    reply = server.http.post(route, content=content)
    seconds = time.monotonic() - started_at
    growth = max(peak_bytes(pid) - memory, 0) / 1e6
    time.sleep(QUIET_SECONDS / 4)
    longest = max((gap for ended_at, gap in gaps if ended_at > started_at), default=seconds)
    refusal = "" if reply.is_success else f" ({reply.json()['error']['message'][:70]})"
    return (
        f"{len(content) / 1e6:.2f} MB got {reply.status_code} in {seconds:.2f} s, with"
        f" {growth:.0f} MB, and a delay of {max(longest - usual_gap, 0) * 1000:.0f} ms{refusal}"
    )


def _stream(server: ServerProcess, gaps: list[tuple[float, float]], done: threading.Event) -> None:
    """Send one streamed request after another, and record the gaps between their events."""

    def arrivals() -> Iterator[float]:
        while not done.is_set():
            with server.http.stream(
                "POST", COMPLETE, json=STREAM | {"speculation": False}
            ) as reply:
                yield from (time.monotonic() for line in reply.iter_lines() if line)

    for before, after in pairwise(arrivals()):
        gaps.append((after, after - before))


def main(argv: Sequence[str] | None = None) -> None:
    parser = BenchmarkParser(__doc__)
    parser.add_argument("--only", type=comma_separated, help="the names of some of the bodies")
    options, settings, _ = parser.parse_with_config(argv, DEFAULTS)
    run(settings, options.only)


if __name__ == "__main__":
    run_as_script(main)
