"""Times the bare engine's step, for each number of clients, context length and draft size.

    python -m pipeline.bench.engine.step           # random weights shaped like Llama-3-8B
    python -m pipeline.bench.engine.step MODEL --clients 1 16 --context 160

It needs only torch, transformers and, on a GPU, triton.
"""

import math
import os
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args, get_type_hints

import torch
from torch import Tensor

from conf.errors import UserError
from conf.schema import DraftConfig, EngineConfig
from pipeline.bench.cli import BenchmarkParser, at_least, run_as_script
from pipeline.bench.engine.random_weights import LLAMA_3_8B, RandomCheckpoint, random_head
from pipeline.bench.harness import interleave
from pipeline.bench.memory import resident_bytes
from serving.core.batch import PAGE_SIZE, ForwardBatch, Segment
from serving.core.request import Request
from serving.core.sampling_params import SamplingParams
from serving.core.tree import Node
from serving.kv_cache.sizing import bytes_per_token
from serving.llm import LLM
from serving.models.causal_lm import CausalLM
from serving.models.loader.checkpoint import Checkpoint
from serving.models.loader.loading import open_checkpoint
from serving.models.spec import ModelSpec
from serving.ops.base import Backend
from serving.ops.memory import release_freed_memory
from serving.ops.select import select_backend, usable_cores
from serving.spec_decode.proposer import Proposal, Proposer

PROBE_COLUMNS = 1 << 14
SPARE_SLOTS = 32  # of the cache, for each sequence's draft
# The bytes of a weight that is quantised on loading, with its share of the scales.
BYTES_BY_WEIGHTS: dict[str | None, float] = {"int8": 17 / 16, "int4": 9 / 16}


@dataclass(frozen=True)
class Grid:
    """The shapes of the steps to time."""

    clients: Sequence[int]
    contexts: Sequence[int]
    rows: Sequence[int]  # for each client: the newest token and the draft
    steps: int  # timed for each shape


class StepTimes(NamedTuple):
    prefill_tokens_per_second: float
    seconds_by_rows: dict[int, float]  # the median


class FixedChain(Proposer):
    """Drafts a chain of `rows - 1` tokens that will not be accepted."""

    name = "chain"
    rows = 1

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        return [Proposal({0: 0.999}) if node.depth < self.rows - 1 else None for node in nodes]


def run(model: str | None, config: EngineConfig, grid: Grid, *, int8: bool, probe_mb: int) -> None:
    checkpoint = open_checkpoint(model) if model else None
    spec = checkpoint.spec if checkpoint else LLAMA_3_8B
    backend = select_backend(config, spec.head_dim)
    device = backend.device
    on_gpu = device.type == "cuda"
    if checkpoint is None:
        if not on_gpu:
            raise UserError("there is no GPU, so name a model that suits a CPU")
        checkpoint = RandomCheckpoint.of(spec, device)
    peak_rate = read_bandwidth(backend, probe_mb)
    prefill_chunk = 1024 if on_gpu else 192
    config = replace(config, max_requests=max(grid.clients), prefill_chunk=prefill_chunk)
    draft = DraftConfig(max_rows=max(grid.rows), tune=False)

    idle = used_memory(device)
    target = CausalLM(checkpoint, backend, int8=int8)
    # A pass, so that whatever is mapped or made on first use counts.
    one_token = ForwardBatch([0], [Segment([0], start=0, count=1, trunk=1)], [0])
    target.forward(one_token, target.new_cache(1, PAGE_SIZE))
    with_target = used_memory(device)
    llm = LLM(checkpoint, config, draft, target=target, decode=lambda tokens: "")
    with_cache = used_memory(device)
    llm.swap(random_head(checkpoint))
    with_head = used_memory(device)

    weight_bytes = read_weight_bytes(checkpoint, "int8" if int8 else None)
    kv_bytes_per_token = spec.kv_size() * backend.dtype.itemsize
    slots = llm.engine.cache.block_manager.size * PAGE_SIZE
    print(
        f"{torch.cuda.get_device_name() if on_gpu else backend.name}: torch reads"
        f" {peak_rate / 1e9:.1f} GB/s. A step reads {weight_bytes / 1e6:.0f} MB of weights."
    )
    print(
        f"Above the idle process: the target {(with_target - idle) / 1e6:.0f} MB"
        f" ({(with_target - idle) / stored_bytes(checkpoint):.2f} times its files),"
        f" cache {(with_cache - with_target) / 1e6:.0f} MB,"
        f" a head {(with_head - with_cache) / 1e6:.0f} MB"
    )
    print(f"The cache may grow to {slots} tokens, {slots * bytes_per_token(target) / 1e6:.0f} MB.")
    print("clients context rows  step ms  x one row   GB/s  of peak  prefill/s  memory MB")
    for context in grid.contexts:
        for clients in grid.clients:
            # The first client also decodes while the others' prompts are prefilled.
            steps = (grid.steps + 1) * len(grid.rows) + clients * context // prefill_chunk
            longest = context + steps + SPARE_SLOTS
            if longest > llm.engine.cache.context or clients * longest > slots:
                print(f"{clients:7} {context:7}  does not fit the cache")
                continue
            times = time_steps(llm, clients, context, grid)
            memory_mb = (used_memory(device) - idle) / 1e6
            for rows, seconds in times.seconds_by_rows.items():
                slowdown = seconds / times.seconds_by_rows[grid.rows[0]]
                rate = (weight_bytes + clients * context * kv_bytes_per_token) / seconds
                print(
                    f"{clients:7} {context:7} {rows:4} {seconds * 1e3:8.2f} {slowdown:10.2f}"
                    f" {rate / 1e9:6.1f} {rate / peak_rate:8.0%}"
                    f" {times.prefill_tokens_per_second:10.0f} {memory_mb:10.0f}"
                )


def time_steps(llm: LLM, clients: int, context: int, grid: Grid) -> StepTimes:
    """Prefill a random prompt for each client, and then time steps with each number of rows."""
    engine = llm.engine
    chain = FixedChain()
    engine.speculator.proposers = [chain]
    rng = random.Random(f"{clients} {context}")
    sampling = SamplingParams(max_tokens=engine.cache.context - context)
    for client in range(clients):
        prompt = rng.choices(range(engine.target.spec.vocab_size), k=context)
        engine.add(engine.prepare(Request(str(client), prompt, sampling, learn=False)))
    started_at = time.perf_counter()
    while not all(seq.generated for seq in engine.seqs.values()):
        engine.step()
    prefill_rate = clients * context / (time.perf_counter() - started_at)

    seconds: dict[int, list[float]] = {rows: [] for rows in grid.rows}
    for _, order in interleave(grid.rows, range(grid.steps + 1)):
        for rows in order:
            chain.rows = rows
            started_at = time.perf_counter()
            engine.step()
            seconds[rows].append(time.perf_counter() - started_at)
    assert len(engine.scheduler.running) == clients, "a request ended or was preempted"
    for request_id in list(engine.seqs):
        engine.abort(request_id)
    # The first step of each shape may compile a kernel or capture a graph.
    medians = {rows: statistics.median(each[1:]) for rows, each in seconds.items()}
    return StepTimes(prefill_rate, medians)


def read_bandwidth(backend: Backend, megabytes: int) -> float:
    """Measure the bytes a second of the fastest of torch's ways to read a large matrix."""
    threads = torch.get_num_threads()
    torch.set_num_threads(usable_cores())
    rows = (megabytes << 20) // (PROBE_COLUMNS * torch.float32.itemsize)
    matrix = torch.ones(rows, PROBE_COLUMNS, dtype=torch.float32, device=backend.device)
    ways: list[Callable[[Tensor], Tensor]] = [torch.sum, torch.amax, lambda each: each @ each[0]]
    best = 0.0
    for read in ways * 5:
        backend.synchronise()
        started_at = time.perf_counter()
        read(matrix)
        backend.synchronise()
        best = max(best, matrix.nbytes / (time.perf_counter() - started_at))
    torch.set_num_threads(threads)
    return best


def used_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device)
    release_freed_memory()
    return resident_bytes(os.getpid())


def stored_bytes(checkpoint: Checkpoint) -> int:
    """Add up the sizes of the files of weights. Random weights count as 16-bit ones."""
    names = {file for file, _ in checkpoint.files.values()}
    if not names:
        return 2 * _parameters(checkpoint.spec)
    return sum((checkpoint.folder / name).stat().st_size for name in names)


def read_weight_bytes(checkpoint: Checkpoint, weights: str | None) -> float:
    """Estimate the bytes of weights that a pass over one token reads."""
    spec = checkpoint.spec
    stored = stored_bytes(checkpoint) / _parameters(spec)
    return spec.active_weights() * min(stored, BYTES_BY_WEIGHTS.get(weights, math.inf))


def _parameters(spec: ModelSpec) -> int:
    return sum(torch.Size(shape).numel() for shape in spec.tensor_shapes().values())


def main(argv: Sequence[str] | None = None) -> None:
    positive = at_least(1)
    backends = get_args(get_type_hints(EngineConfig)["backend"])
    parser = BenchmarkParser(__doc__)
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a hub name or a folder")
    parser.add_argument("--clients", type=positive, nargs="+", default=[1, 4, 16, 64])
    parser.add_argument("--context", type=positive, nargs="+", default=[1024, 8192, 32768])
    parser.add_argument("--rows", type=positive, nargs="+", default=[1, 4, 8], help="a client")
    parser.add_argument("--steps", type=positive, default=20, help="timed for each shape")
    parser.add_argument("--backend", choices=backends, default="auto")
    parser.add_argument("--int8", action="store_true", help="weights=int8")
    parser.add_argument("--inexact", action="store_true", help="engine.exact=false")
    parser.add_argument("--probe-mb", type=positive, default=1024, help="read to find the peak")
    options = parser.parse_args(argv)
    config = EngineConfig(options.backend, exact=not options.inexact, prefix_cache=False)
    grid = Grid(options.clients, options.context, options.rows, options.steps)
    run(options.model, config, grid, int8=options.int8, probe_mb=options.probe_mb)


if __name__ == "__main__":
    run_as_script(main)
