"""The size of traces, and the rate at which each part takes them.

    python -m pipeline.bench.system.capacity CACHE REQUESTS.jsonl[,...]

Tokens are those of prompts and replies together, unless stated.
"""

import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import count, cycle
from pathlib import Path

import psutil

from conf.errors import UserError
from conf.schema import DEFAULT_TENANT, Config
from datastore.records import Acceptance, encode
from datastore.traces.feature_ring import FeatureRing
from datastore.traces.redis_server import private_redis
from datastore.traces.redis_stream import connect
from datastore.traces.store import StoreAddress, TraceStore
from pipeline.bench.cli import (
    BenchmarkParser,
    at_least,
    comma_separated,
    positive_number,
    run_as_script,
)
from pipeline.bench.drafters.offline_trainer import offline_trainer
from pipeline.bench.drafters.recordings import recorded_examples
from pipeline.bench.model import BenchModel, with_cache_tokens
from pipeline.bench.proposers import proposer_context
from pipeline.bench.system.server_process import cpu_seconds
from serving.spec_decode.factory import build_proposer
from serving.spec_decode.proposers.suffix import HistorySuffixProposer
from training.data.example import Example

# Stored beside each trace, so that the statistics have a real request's size.
TYPICAL_ACCEPTANCE = Acceptance(
    passes=40,
    tokens=120,
    drafts=40,
    drafted=300,
    accepted=80,
    by_source={"request": 10, "history": 40, "head": 30},
    drafter_version=12,
)


def run(
    config: Config, cache: Path, files: Sequence[str], *, requests: int, seconds: float
) -> None:
    model = BenchModel(with_cache_tokens(config, 8192))
    by_file = [recorded_examples(model, cache, file, requests) for file in files]
    if len({len(each) for each in by_file}) > 1:
        raise UserError(f"each file needs {requests} requests")
    examples = [example for one_of_each in zip(*by_file, strict=True) for example in one_of_each]
    tokens = _count_tokens(examples)
    reply_share = 1 - sum(example.trace.prompt_length for example in examples) / tokens
    print(f"{tokens / len(examples):.0f} tokens a request, {reply_share:.2f} of them replies")
    measure_index(model, examples)
    with tempfile.TemporaryDirectory(prefix="draftloop-bench-") as folder:
        measure_redis(config, Path(folder), examples, seconds)
    measure_features(config, examples, seconds)
    measure_trainer(model, examples[:requests])


def measure_index(model: BenchModel, examples: Sequence[Example]) -> None:
    ctx = proposer_context(model.config, model.config.draft, model.drafter_spec, model.target)
    history = build_proposer("history", ctx)
    assert isinstance(history, HistorySuffixProposer)
    started_at = time.perf_counter()
    for example in examples:
        trace = example.trace
        history.add(trace.tenant, trace.prompt, trace.tokens[trace.prompt_length :])
    rate = _count_tokens(examples) / (time.perf_counter() - started_at)
    print(f"index: {rate:.0f} tokens a second")


def measure_redis(config: Config, home: Path, examples: Sequence[Example], seconds: float) -> None:
    """Write traces and their statistics to a private Redis. Features never go there."""
    with private_redis(home / "redis") as url:
        store = TraceStore(StoreAddress(home, url, "model", config.store))
        server_info = connect(url).info
        server = psutil.Process(server_info()["process_id"])

        def write(example: Example) -> None:
            trace = example.trace
            store.stats.append(encode(TYPICAL_ACCEPTANCE, trace=trace.id, tenant=DEFAULT_TENANT))
            store.traces.append(encode(trace))

        memory_before = server_info()["used_memory"]
        for example in examples:
            write(example)
        held = server_info()["used_memory"] - memory_before
        payload = store.traces.size()[1] + store.stats.size()[1]
        tokens = _count_tokens(examples)
        print(f"bytes a token: {payload / tokens:.1f} of payload, {held / tokens:.1f} in Redis")
        cpu_before = cpu_seconds(server)
        rate = _sustained_rate(write, examples, seconds)
        cores = (cpu_seconds(server) - cpu_before) / seconds
        print(f"Redis: {rate:.0f} tokens a second from one writer, for {cores:.2f} of a core")


def measure_features(config: Config, examples: Sequence[Example], seconds: float) -> None:
    """Write features as each replica does, to its own node's disk."""
    ring = FeatureRing(int(config.store.feature_mb * 1e6))
    ids = map(str, count())
    rate = _sustained_rate(lambda example: ring.put(next(ids), example.features), examples, seconds)
    size = examples[0].features[0].nbytes
    print(f"features: {rate:.0f} tokens a second of {size} bytes: {rate * size / 1e6:.0f} MB")


def measure_trainer(model: BenchModel, examples: Sequence[Example]) -> None:
    with offline_trainer(model.drafter_spec, model.config) as trainer:
        started_at = time.perf_counter()
        steps = trainer.train_on(examples)["steps"]
        rate = _count_tokens(examples) / (time.perf_counter() - started_at)
    if not steps:
        raise UserError("the trainer made no step: raise --requests, or lower train.min_traces")
    print(f"trainer: {rate:.0f} tokens a second, in {steps} steps and their gates")


def _sustained_rate(
    work: Callable[[Example], object], examples: Sequence[Example], seconds: float
) -> float:
    """Work through the examples again and again, and return the tokens a second."""
    endless = cycle(examples)
    tokens = 0
    started_at = time.perf_counter()
    while time.perf_counter() - started_at < seconds:
        example = next(endless)
        work(example)
        tokens += len(example.trace.tokens)
    return tokens / (time.perf_counter() - started_at)


def _count_tokens(examples: Iterable[Example]) -> int:
    return sum(len(example.trace.tokens) for example in examples)


def main(argv: Sequence[str] | None = None) -> None:
    parser = BenchmarkParser(__doc__)
    parser.add_argument("cache", type=Path, metavar="CACHE", help="keeps the target's traces")
    parser.add_argument("files", type=comma_separated, metavar="REQUESTS.jsonl[,...]")
    parser.add_argument("--requests", type=at_least(1), default=64, help="from each file")
    parser.add_argument("--seconds", type=positive_number, default=5, help="for each rate")
    options, _, config = parser.parse_with_config(argv)
    run(config, options.cache, options.files, requests=options.requests, seconds=options.seconds)


if __name__ == "__main__":
    run_as_script(main)
