"""The size of traces, and the rate at which each part that is not replicated takes them.

python -m pipeline.bench.system.capacity CACHE REQUESTS.jsonl[,...]

CACHE keeps the target's traces. Tokens are those of prompts and replies together, unless stated.
"""

import sys
import tempfile
import time
from itertools import cycle, takewhile
from pathlib import Path

import psutil

from actors.cluster.ray_cluster import ray_cluster
from conf.schema import Config
from datastore.home import Home
from datastore.records import Acceptance, encode
from datastore.traces.redis_server import private_redis
from datastore.traces.redis_stream import connect
from datastore.traces.store import StoreAddress, TraceStore
from pipeline.bench.drafters.recordings import offline, recorded
from pipeline.bench.model import Subject
from serving.spec_decode.proposers.suffix import HistorySuffixProposer
from training.state_store import TrainerStateStore

EACH = 64
OUTCOME = Acceptance(40, 120, 40, 300, 80, {"request": 10, "history": 40, "head": 30}, 12)


def rate(examples, work, seconds=5):
    start, tokens = time.perf_counter(), 0
    for example in takewhile(lambda _: time.perf_counter() - start < seconds, cycle(examples)):
        work(example)
        tokens += len(example.trace.tokens)
    return tokens / (time.perf_counter() - start)


def redis(examples, home):
    with private_redis(home / "redis") as url:
        store, client = TraceStore(StoreAddress(home, url, "model", Config.store)), connect(url)
        server = psutil.Process(client.info()["process_id"])

        def add(example):
            store.stats.append(encode(OUTCOME, trace=example.trace.id, tenant="default"))
            store.traces.append(encode(example.trace))

        tokens, before = sum(len(e.trace.tokens) for e in examples), client.info()["used_memory"]
        list(map(add, examples))
        payload = store.traces.size()[1] + store.stats.size()[1]
        held = client.info()["used_memory"] - before
        print(f"bytes a token: {payload / tokens:.1f} of payload, {held / tokens:.1f} in Redis")
        start, found = sum(server.cpu_times()[:2]), rate(examples, add)
        busy = (sum(server.cpu_times()[:2]) - start) / 5
        print(f"Redis: {found:.0f} tokens a second from one writer, for {busy:.2f} of a core")


def hub(examples, home):
    with ray_cluster(None):
        from actors.cluster.placement import here, spawn
        from actors.replicas.coordinator import ReplicaCoordinator
        from actors.replicas.file_server import Remote

        files = Home(home, "sqlite"), StoreAddress(home, None, "model", Config.store)
        actor = spawn(
            ReplicaCoordinator, here(), *files, TrainerStateStore(home, "model"), Config.placement
        )
        (features := Remote(actor, "features")).has("nothing")
        found = rate(examples, lambda example: features.put(example.trace.id, example.features))
        size = examples[0].features[0].nbytes
        print(f"hub: {found:.0f} tokens a second of {size} bytes: {found * size / 1e6:.0f} MB")


def main(cache, files):
    subject = Subject()
    kinds = [recorded(subject, cache, file, EACH) for file in files.split(",")]
    examples = [example for row in zip(*kinds, strict=True) for example in row]
    tokens = sum(len(e.trace.tokens) for e in examples)
    replies = tokens - sum(e.trace.prompt_length for e in examples)
    print(f"{tokens / len(examples):.0f} tokens a request, {replies / tokens:.2f} of them replies")
    history, start = HistorySuffixProposer(Config.draft.history_tokens), time.perf_counter()
    for trace in (example.trace for example in examples):
        history.add(trace.tenant, trace.prompt, trace.tokens[trace.prompt_length :])
    print(f"index: {tokens / (time.perf_counter() - start):.0f} tokens a second")
    with tempfile.TemporaryDirectory() as folder:
        redis(examples, Path(folder))
        hub(examples, Path(folder))
    with offline(subject.model.drafter_spec, Config()) as trainer:
        start, lessons = time.perf_counter(), examples[:EACH]
        status = trainer.teach(lessons)
        found = sum(len(e.trace.tokens) for e in lessons) / (time.perf_counter() - start)
        print(f"trainer: {found:.0f} tokens a second, in {status['steps']} steps and their gates")


if __name__ == "__main__":
    main(*sys.argv[1:])
