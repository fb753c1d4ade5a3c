"""Each rank's memory, and the time of a plain step, on 1, 2 and 4 Ray actors.

python -m pipeline.bench.system.ranks [KEY=VALUE ...]

Memory is the private memory that loading the target adds to a process. One rank runs first and
last, which shows the machine's drift.
"""

import gc
import statistics
import sys
import time
from dataclasses import replace

import psutil

from pipeline.cli.config import load_config
from pipeline.launch.cluster import open_cluster, plan_placement
from pipeline.launch.model import open_model
from serving.core.batch import ForwardBatch, Segment
from serving.models.causal_lm import CausalLM
from serving.ops.memory import release_freed_memory


def private(processes):
    gc.collect()
    release_freed_memory()
    return [(info := p.memory_info()).rss - info.shared for p in processes]


def measure(checkpoint, ranks, processes):
    before = private(processes)
    target = ranks.build(CausalLM, checkpoint, ranks.backend, False, ranks)
    sizes = [f"{(b - a) / 1e6:.0f}" for a, b in zip(before, private(processes), strict=True)]
    cache, times = target.new_cache(4, 64), []
    for at in range(64):
        start = time.perf_counter()
        target.forward(ForwardBatch([at], [Segment(range(4), at, 1, at + 1)], [0]), cache)
        times.append(time.perf_counter() - start)
    print(f"{', '.join(sizes)} MB; {1000 * statistics.median(times):.0f} ms", flush=True)
    return target


def main(*overrides):
    config, kept, seen = load_config(list(overrides)), [], set()
    checkpoint, own = open_model(config).checkpoint, psutil.Process()
    with open_cluster(config):
        from actors.cluster.placement import reserve
        from actors.engine.tensor_parallel import start_ranks

        for size in (1, 2, 4, 1):
            layout = plan_placement(replace(config, tensor_parallel=size))
            kept.append(reservation := reserve(layout))
            ranks = start_ranks(
                config.engine, checkpoint.spec.head_dim, layout, reservation.__enter__()
            )
            actors = {p for p in own.children(True) if "RankActor" in " ".join(p.cmdline())}
            kept.append(measure(checkpoint, ranks, [own, *(actors - seen)]))
            seen |= actors


if __name__ == "__main__":
    main(*sys.argv[1:])
