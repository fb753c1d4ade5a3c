"""A real server under 32 clients, hang-ups and swaps, with small caps so that they are reached.

python -m pipeline.bench.system.soak MINUTES LEARN.jsonl [KEY=VALUE ...]

Four requests in five are repeats, whose replies are compared with plain decoding's. The others are
new, and a sample of them is compared afterwards. Each minute it prints the memory of the server's
processes, and every third it pins another version for a minute.
"""

import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from datastore.home import model_of_home
from datastore.registry.model_registry import PINNED, Registry
from pipeline.bench.model import bodies
from tests.support.models import SMALL
from tests.support.servers import QUICK, UNTUNED, Server, alive

CLIENTS, REPEATED, AUDITED = 32, 48, 100
CAPS = ["store.trace_mb=0.1", "store.feature_mb=40", "store.versions=3", "engine.cache_tokens=1536"]
CAPS += ["draft.history_tokens=4096", "draft.table_entries=4096", "train.round_steps=32"]
DRAFTING = [UNTUNED, "draft.max_rows=4"]  # at this load, a tuner on a CPU would draft nothing
OPTIONS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_k": 40},
    {"temperature": 0, "presence_penalty": 1, "stop": ["."]},
    {"temperature": 0.5, "response_format": {"type": "json_object"}},
]
ROUTE = "/v1/chat/completions"


async def reply(http, body, counts, leave_after=None):
    """The text, or None after a hang-up or an error."""
    text = ""
    with suppress(TimeoutError):
        async with asyncio.timeout(leave_after), http.stream("POST", ROUTE, json=body) as response:
            counts[response.status_code] += 1
            async for line in response.aiter_lines():
                if '"error":' in line[:16]:
                    counts["errors"] += 1
                    return None
                if line.startswith("data: {"):
                    text += json.loads(line[6:])["choices"][0]["delta"]["content"]
            return text
    counts["hang-ups"] += 1
    return None


def memory(server):
    parts, names = Counter(), ("EngineActor", "TrainerActor", "redis")
    for process in alive([psutil.Process(server.process.pid), *server.children()]):
        line = "http" if process.pid == server.process.pid else " ".join(process.cmdline())
        name = next((name for name in (*names, "http") if name in line[:30]), "Ray")
        info = process.memory_info()
        parts[name] += (info.rss - info.shared) >> 20  # without files that it has mapped
    return dict(parts)


async def soak(server, minutes, prompts):
    rng, counts, unchecked = random.Random(0), Counter(), []
    requests = [
        body | OPTIONS[i % len(OPTIONS)] | {"max_tokens": 24, "seed": i, "stream": True}
        for i, body in enumerate(prompts)
    ]
    repeated, fresh = requests[:REPEATED], iter(requests[REPEATED:])
    async with httpx.AsyncClient(base_url=server.url, timeout=600, trust_env=False) as http:

        async def plainly(some):
            plain = {"speculation": False, "learn": False, "cache_salt": "plain"}
            return await asyncio.gather(*(reply(http, body | plain, Counter()) for body in some))

        async def client():
            while time.monotonic() < end:
                at = rng.randrange(REPEATED)
                body = next(fresh, repeated[at]) if rng.random() < 0.2 else repeated[at]
                leave = rng.uniform(0, 20) if rng.random() < 0.15 else None
                if (text := await reply(http, body, counts, leave)) is None:
                    continue
                if body is repeated[at]:
                    counts["same" if text == expected[at] else "changed"] += 1
                else:
                    unchecked.append((body, text))

        expected, end = await plainly(repeated), time.monotonic() + 60 * minutes
        clients = asyncio.gather(*(client() for _ in range(CLIENTS)))
        registry = await asyncio.to_thread(
            Registry, None, server.home, model_of_home(server.home)[1]
        )
        for minute in range(1, minutes + 1):
            await asyncio.sleep(end - 60 * (minutes - minute) - time.monotonic())
            status, versions = (await http.get("/admin/status")).json(), registry.versions()
            sizes = status["drafter"]["version"], status["traces"]["stored"], status["index"]
            print(minute, memory(server), *sizes, dict(counts), flush=True)
            others = [v.number for v in versions if v.number != status["drafter"]["version"]]
            registry.set_alias(PINNED, rng.choice(others) if others and minute % 3 == 0 else None)
        await clients
        audit = rng.sample(unchecked, min(AUDITED, len(unchecked)))
        for (_, text), plain in zip(audit, await plainly(b for b, _ in audit), strict=True):
            counts["same" if text == plain else "changed"] += 1
    status = server.status()
    print(dict(counts), status["engine"], status["speculation"], status["parts"], sep="\n")


def main(minutes, file, *overrides):
    settings = [*QUICK, *CAPS, "train.share=0.3", *DRAFTING, *overrides]
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(SMALL, Path(folder, "home"), *settings) as server,
    ):
        asyncio.run(soak(server, int(minutes), bodies(file)))


if __name__ == "__main__":
    main(*sys.argv[1:])
