"""A real server under many clients, hang-ups and swaps, with small caps so that they are reached.

    python -m pipeline.bench.system.soak MINUTES LEARN.jsonl

Four requests in five are repeats, whose replies are compared with plain decoding's. The others are
new, and a sample of them is compared afterwards. After each period it prints the memory of the
server's processes, in MB, and after every third it pins another version for one period. With
--tenants, each request has the key of one of so many. With --pause, the clients rest for so long
in each period. The trainer practises after a minute of that, if it owes no steps: lower
train.epochs until it does.
"""

import asyncio
import json
import math
import random
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from datastore.home import model_of_home
from datastore.registry.model_registry import PINNED, Registry
from pipeline.bench.cli import BenchmarkParser, at_least, positive_number, run_as_script
from pipeline.bench.harness import TextMatch
from pipeline.bench.memory import private_bytes
from pipeline.bench.system.server_process import ServerProcess, role_of
from pipeline.bench.workload import Body, read_bodies

DEFAULTS = (
    "model=HuggingFaceTB/SmolLM2-135M-Instruct",
    # So that versions are promoted within minutes.
    "train.min_traces=12",
    "train.epochs=8",
    "train.batch_tokens=96",
    "train.round_steps=32",
    "train.share=0.3",
    "gate.hold_out=0.25",
    # The caps.
    "store.trace_mb=0.1",
    "store.feature_mb=40",
    "store.versions=3",
    "engine.cache_tokens=1536",
    "draft.history_tokens=4096",
    "draft.table_entries=4096",
    # At this load, a tuner on a CPU would draft nothing.
    "draft.tune=false",
    "draft.max_rows=4",
)
SAMPLING: tuple[Body, ...] = (
    {"temperature": 0},
    {"temperature": 0.8, "top_k": 40},
    {"temperature": 0, "presence_penalty": 1, "stop": ["."]},
    {"temperature": 0.5, "response_format": {"type": "json_object"}},
)
PLAINLY = {"speculation": False, "learn": False, "cache_salt": "plain"}
ROUTE = "/v1/chat/completions"
REPEATED_REQUESTS = 48
AUDITED_REQUESTS = 100  # of the new ones
NEW_SHARE = 0.2
HANG_UP_SHARE = 0.15
MAX_PATIENCE_SECONDS = 20
ADMIN_KEY = "key-admin"
PIN_EVERY = 3  # periods

Outcomes = Counter[int | str]  # HTTP statuses, "errors", "hang-ups", "same" and "changed"


@dataclass(frozen=True)
class Load:
    clients: int
    seconds: float
    period_seconds: float
    tenants: int = 0
    pause_seconds: float = 0


class Reply(NamedTuple):
    body: Body
    text: str


class Soak:
    def __init__(
        self, server: ServerProcess, http: httpx.AsyncClient, bodies: Sequence[Body], load: Load
    ) -> None:
        self.outcomes: Outcomes = Counter()
        self._server = server
        self._http = http
        self._load = load
        self._rng = random.Random(0)
        requests = [
            body | sampling | {"max_tokens": 24, "seed": seed, "stream": True}
            for seed, (body, sampling) in enumerate(zip(bodies, cycle(SAMPLING)))
        ]
        self._repeated = requests[:REPEATED_REQUESTS]
        self._new = iter(requests[REPEATED_REQUESTS:])
        self._unchecked: list[Reply] = []

    async def run(self) -> None:
        expected = await self._decode_plainly(self._repeated)
        # Before the load starts, since it imports MLflow.
        _, fingerprint = model_of_home(self._server.home)
        registry = await asyncio.to_thread(Registry, None, self._server.home, fingerprint)
        started_at = time.monotonic()
        ends_at = started_at + self._load.seconds
        clients = [self._client(expected, started_at) for _ in range(self._load.clients)]
        await asyncio.gather(self._monitor(registry, started_at, ends_at), *clients)

        audited = self._rng.sample(self._unchecked, min(AUDITED_REQUESTS, len(self._unchecked)))
        plain_texts = await self._decode_plainly([reply.body for reply in audited])
        for reply, plain_text in zip(audited, plain_texts, strict=True):
            self._compare(reply.text, plain_text)

    async def _client(self, expected: Sequence[str | None], started_at: float) -> None:
        rng, load = self._rng, self._load
        while (elapsed := time.monotonic() - started_at) < load.seconds:
            left_of_period = load.period_seconds - elapsed % load.period_seconds
            if left_of_period < load.pause_seconds:
                await asyncio.sleep(left_of_period)
                continue
            index = rng.randrange(len(self._repeated))
            new = next(self._new, None) if rng.random() < NEW_SHARE else None
            patience = None
            if rng.random() < HANG_UP_SHARE:
                patience = rng.uniform(0, min(load.period_seconds / 3, MAX_PATIENCE_SECONDS))
            key = f"key-{rng.randrange(load.tenants or 1)}"
            body = new or self._repeated[index]
            text = await read_reply(self._http, body, self.outcomes, patience, key)
            if text is None:
                continue
            if new:
                self._unchecked.append(Reply(new, text))
            else:
                self._compare(text, expected[index])

    async def _monitor(self, registry: Registry, started_at: float, ends_at: float) -> None:
        """After each period, print a line, and pin or unpin a version."""
        load = self._load
        for period in range(1, math.ceil(load.seconds / load.period_seconds) + 1):
            due_at = min(started_at + period * load.period_seconds, ends_at)
            await asyncio.sleep(due_at - time.monotonic())
            status = await asyncio.to_thread(self._server.status)
            serving = status["drafter"]["version"]
            sizes: list[object] = [serving, status["traces"]["stored"], status["index"]]
            sizes += [f"{key}={status['trainer'].get(key)}" for key in ("steps", "practice_traces")]
            print(period, memory_by_role(self._server), *sizes, dict(self.outcomes), flush=True)
            others = [each.number for each in registry.versions() if each.number != serving]
            pinned = self._rng.choice(others) if others and period % PIN_EVERY == 0 else None
            registry.set_alias(PINNED, pinned)

    async def _decode_plainly(self, bodies: Sequence[Body]) -> list[str | None]:
        replies = [read_reply(self._http, body | PLAINLY, Counter()) for body in bodies]
        return await asyncio.gather(*replies)

    def _compare(self, text: str, plain_text: str | None) -> None:
        self.outcomes["same" if text == plain_text else "changed"] += 1


async def read_reply(
    http: httpx.AsyncClient,
    body: Body,
    outcomes: Outcomes,
    patience: float | None = None,
    key: str = "key-0",
) -> str | None:
    """Stream a reply's text. Return None after an error, or a hang-up after `patience` seconds."""
    text = ""
    request = http.stream("POST", ROUTE, json=body, headers={"authorization": f"Bearer {key}"})
    try:
        async with asyncio.timeout(patience), request as response:
            outcomes[response.status_code] += 1
            async for line in response.aiter_lines():
                if '"error":' in line[:16]:
                    outcomes["errors"] += 1
                    return None
                if line.startswith("data: {"):
                    text += json.loads(line.removeprefix("data: "))["choices"][0]["delta"][
                        "content"
                    ]
    except TimeoutError:
        outcomes["hang-ups"] += 1
        return None
    return text


def memory_by_role(server: ServerProcess) -> dict[str, int]:
    """Add up the private megabytes of each kind of process."""
    megabytes = Counter[str]()
    for process in server.processes():
        with suppress(psutil.NoSuchProcess, OSError):  # it has just ended
            role = "http" if process == server.process else role_of(process)
            megabytes[role] += private_bytes(process.pid) >> 20
    return dict(megabytes)


def run(settings: Sequence[str], file: str, load: Load) -> None:
    bodies = read_bodies(file)

    async def soak_server(server: ServerProcess) -> Outcomes:
        async with httpx.AsyncClient(base_url=server.url, timeout=600, trust_env=False) as http:
            soak = Soak(server, http, bodies, load)
            await soak.run()
            return soak.outcomes

    with ExitStack() as stack:
        if load.tenants:
            keys_file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "keys.yaml")
            tenants = {
                f"t{number}": {"keys": f"key-{number}", "learning": "shared"}
                for number in range(load.tenants)
            }
            keys_file.write_text(json.dumps({"admin": ADMIN_KEY, "tenants": tenants}))
            settings = [*settings, f"api.keys_file={keys_file}"]
        server = stack.enter_context(ServerProcess(settings))
        server.http.headers["authorization"] = f"Bearer {ADMIN_KEY}"
        server.wait_until_ready()
        outcomes = asyncio.run(soak_server(server))
        status = server.status()
    print(dict(outcomes), status["engine"], status["speculation"], status["parts"], sep="\n")
    TextMatch(outcomes["same"], outcomes["same"] + outcomes["changed"]).require_all("server")


def main(argv: Sequence[str] | None = None) -> None:
    parser = BenchmarkParser(__doc__)
    parser.add_argument("minutes", type=positive_number, metavar="MINUTES")
    parser.add_argument("file", metavar="LEARN.jsonl")
    parser.add_argument("--clients", type=at_least(1), default=32)
    parser.add_argument("--period", type=positive_number, default=60, help="in seconds")
    parser.add_argument("--tenants", type=at_least(1), default=0)
    parser.add_argument("--pause", type=positive_number, default=0, help="in seconds")
    options, settings, _ = parser.parse_with_config(argv, DEFAULTS)
    if options.pause >= options.period:
        parser.error("--pause must be shorter than --period")
    seconds = 60 * options.minutes
    load = Load(options.clients, seconds, options.period, options.tenants, options.pause)
    run(settings, options.file, load)


if __name__ == "__main__":
    run_as_script(main)
