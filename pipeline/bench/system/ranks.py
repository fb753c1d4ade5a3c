"""Each rank's memory, and the time of a plain step, on 1, 2 and 4 Ray actors.

    python -m pipeline.bench.system.ranks

Memory is the private memory that loading the target adds to a process. One rank runs first and
last, which shows the machine's drift.
"""

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from conf.schema import Config
from pipeline.bench.cli import BenchmarkParser, at_least, run_as_script
from pipeline.bench.tensor_parallel import private_bytes_by_rank, run_on_ranks
from pipeline.launch.cluster import open_cluster
from pipeline.launch.model import open_model
from serving.core.batch import ForwardBatch, Segment, pages_for
from serving.distributed.executor import TensorParallelExecutor
from serving.models.causal_lm import CausalLM
from serving.models.loader.checkpoint import Checkpoint

STEPS = 64


class RankFigures(NamedTuple):
    bytes_by_rank: list[int]
    step_seconds: float  # the median


def run(config: Config, sizes: Sequence[int]) -> None:
    # This also refuses more ranks than the model can be split over.
    checkpoint = open_model(replace(config, tensor_parallel=max(sizes))).checkpoint
    with open_cluster(config):
        for size in sizes:
            figures = run_on_ranks(
                replace(config, tensor_parallel=size),
                checkpoint.spec.head_dim,
                partial(measure, checkpoint),
            )
            megabytes = ", ".join(f"{each / 1e6:.0f}" for each in figures.bytes_by_rank)
            print(f"{megabytes} MB; {1000 * figures.step_seconds:.0f} ms", flush=True)


def measure(checkpoint: Checkpoint, ranks: TensorParallelExecutor) -> RankFigures:
    before = ranks.call(private_bytes_by_rank, ranks)
    target = ranks.build(CausalLM, checkpoint, ranks.backend, False, ranks)
    after = ranks.call(private_bytes_by_rank, ranks)
    pages = pages_for(STEPS)
    cache = target.new_cache(pages, STEPS)
    seconds = []
    for position in range(STEPS):
        segment = Segment(range(pages), start=position, count=1, trunk=position + 1)
        started_at = time.perf_counter()
        target.forward(ForwardBatch([position], [segment], [0]), cache)
        ranks.backend.synchronise()
        seconds.append(time.perf_counter() - started_at)
    added = [end - start for start, end in zip(before, after, strict=True)]
    return RankFigures(added, statistics.median(seconds))


def main(argv: Sequence[str] | None = None) -> None:
    parser = BenchmarkParser(__doc__)
    parser.add_argument("--ranks", type=at_least(1), nargs="+", default=[1, 2, 4, 1])
    options, _, config = parser.parse_with_config(argv)
    run(config, options.ranks)


if __name__ == "__main__":
    run_as_script(main)
