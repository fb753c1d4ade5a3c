"""Times the bare engine's step. Needs only torch, transformers, llguidance and, on a GPU, triton.

python -m pipeline.bench.engine.step                  # random weights shaped like Llama-3-8B
python -m pipeline.bench.engine.step MODEL --clients 1 16 --context 160
"""

import argparse
import random
import statistics
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from conf.schema import DraftConfig, EngineConfig
from serving.kv_cache.sizing import bytes_per_token
from serving.layers.rotary import RotaryEmbedding
from serving.models.causal_lm import CausalLM
from serving.models.families.llama import LlamaSpec
from serving.models.loader.checkpoint import Checkpoint
from serving.models.loader.loading import open_checkpoint
from serving.ops.memory import release_freed_memory
from serving.ops.select import select_backend, usable_cores
from serving.spec_decode.proposer import Proposal, Proposer
from tests.support.engines import CheckedLLM, ask, drafter_of, random_head

LLAMA_3_8B = LlamaSpec(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    heads=32,
    kv_heads=8,
    head_dim=128,
    windows=(0,) * 32,
    context=36864,
    eps=1e-5,
    rotary=RotaryEmbedding(tuple(500000 ** (-i / 64) for i in range(64))),
    tied=False,
)


@dataclass(frozen=True)
class RandomCheckpoint(Checkpoint):
    device: torch.device

    def tensor(self, name):
        shape = self.spec.tensor_shapes()[name]
        noise = torch.randn(shape, dtype=torch.bfloat16, device=self.device)
        return noise * 0.02 + (len(shape) == 1)


class Chain(Proposer):
    """Drafts `rows - 1` tokens that will not be accepted."""

    name, rows = "chain", 1

    def propose(self, nodes):
        return [Proposal({0: 0.999}) if node.depth < self.rows - 1 else None for node in nodes]


def memory(device):
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device)
    release_freed_memory()
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmRSS"].split()[0]) * 1024


def bandwidth(backend):
    """Bytes a second, for the fastest of torch's ways to read a gigabyte."""
    threads, best = torch.get_num_threads(), 0.0
    torch.set_num_threads(usable_cores())
    data = torch.ones(1 << 14, 1 << 14, device=backend.device)
    for read in [torch.sum, torch.amax, lambda matrix: matrix @ matrix[0]] * 5:
        backend.synchronise()
        start = time.perf_counter()
        read(data)
        backend.synchronise()
        best = max(best, data.nbytes / (time.perf_counter() - start))
    torch.set_num_threads(threads)
    return best


def measure(llm, clients, context, rows, steps):
    """Prompt tokens a second, and the median seconds of a step for each number of rows."""
    engine, chain, rng = llm.engine, Chain(), random.Random(f"{clients} {context}")
    llm.use(chain)
    vocabulary = range(engine.target.spec.vocab_size)
    for _ in range(clients):
        engine.add(
            engine.prepare(ask(rng.choices(vocabulary, k=context), engine.cache.context - context))
        )
    start = time.perf_counter()
    while not all(seq.generated for seq in engine.seqs.values()):
        engine.step()
    prefill = clients * context / (time.perf_counter() - start)
    times = {count: [] for count in rows}
    for chain.rows in rows * (steps + 1):  # in turn, as the machine drifts
        start = time.perf_counter()
        engine.step()
        times[chain.rows].append(time.perf_counter() - start)
    assert len(engine.scheduler.running) == clients
    for id_ in list(engine.seqs):
        engine.abort(id_)
    return prefill, {count: statistics.median(seconds[1:]) for count, seconds in times.items()}


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", nargs="?")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 4, 16, 64])
    parser.add_argument("--context", type=int, nargs="+", default=[1024, 8192, 32768])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 8], help="for each client")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--int8", action="store_true")
    parser.add_argument("--inexact", action="store_true", help="engine.exact=false")
    options = parser.parse_args(arguments)

    config = EngineConfig(options.backend, exact=not options.inexact, prefix_cache=False)
    checkpoint = open_checkpoint(options.model) if options.model else None
    spec = checkpoint.spec if checkpoint else LLAMA_3_8B
    backend = select_backend(config, spec.head_dim)
    device = backend.device
    if not checkpoint and device.type != "cuda":
        parser.error("there is no GPU, so name a model that suits a CPU")
    checkpoint = checkpoint or RandomCheckpoint(Path(), spec, {}, frozenset(), "random", device)
    peak, idle = bandwidth(backend), memory(device)
    chunk = 1024 if device.type == "cuda" else 192
    config = replace(config, max_requests=max(options.clients), prefill_chunk=chunk)
    draft = DraftConfig(max_rows=max(options.rows), tune=False)
    target = CausalLM(checkpoint, backend, int8=options.int8)
    loaded = memory(device)
    llm = CheckedLLM(checkpoint, draft=draft, on=target, **vars(config))
    cached = memory(device)
    llm.swap(drafter_of(checkpoint, random_head(checkpoint, 0, 4096, spec.intermediate_size // 4)))
    parts = {
        "the target": loaded - idle,
        "cache": cached - loaded,
        "a head": memory(device) - cached,
    }

    sizes = {name: torch.Size(shape).numel() for name, shape in spec.tensor_shapes().items()}
    embedding = sizes["model.embed_tokens.weight"]
    read = (sum(sizes.values()) - embedding * (not spec.tied)) * (17 / 16 if options.int8 else 2)
    per_token = 2 * spec.num_layers * spec.kv_heads * spec.head_dim * backend.dtype.itemsize
    slots = llm.engine.cache.block_manager.size * 16
    print(f"{torch.cuda.get_device_name() if device.type == 'cuda' else backend.name}", end=": ")
    print(f"torch reads {peak / 1e9:.1f} GB/s. A step reads {read / 1e6:.0f} MB of weights.")
    most = slots * bytes_per_token(target)
    print("Above the idle process:", ", ".join(f"{k} {n / 1e6:.0f} MB" for k, n in parts.items()))
    print(f"The cache may grow to {slots} tokens, {most / 1e6:.0f} MB.")
    print("clients context rows  step ms  x one row   GB/s  of peak  prefill/s  memory MB")
    for context in options.context:
        for clients in options.clients:
            grown = context + (options.steps + 1) * len(options.rows) + clients * context // chunk
            if grown + 32 > llm.engine.cache.context or clients * (grown + 32) > slots:
                print(f"{clients:7} {context:7}  does not fit the cache")
                continue
            prefill, seconds = measure(llm, clients, context, options.rows, options.steps)
            for rows, step in seconds.items():
                rate = (read + clients * context * per_token) / step
                print(
                    f"{clients:7} {context:7} {rows:4} {step * 1e3:8.2f}"
                    f" {step / seconds[options.rows[0]]:10.2f} {rate / 1e9:6.1f} {rate / peak:8.0%}"
                    f" {prefill:10.0f} {(memory(device) - idle) / 1e6:10.0f}"
                )


if __name__ == "__main__":
    main()
