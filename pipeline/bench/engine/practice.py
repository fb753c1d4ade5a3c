"""How much later a request gets its first token when it arrives during the trainer's practice.

    python -m pipeline.bench.engine.practice REQUESTS.jsonl [--requests 16]

A bare engine answers the requests, and then practises on one batch of their traces. After every few
passes a request arrives, at the worst moment: just as a pass of practice has started. Its time to
the first token, that pass included, is compared with the same prompt's on an engine that is idle.
"""

import statistics
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

from conf.errors import UserError
from conf.schema import Config
from datastore.records import Trace
from pipeline.bench.cli import BenchmarkParser, at_least, run_as_script
from pipeline.bench.model import PLAIN, BenchModel, with_cache_tokens
from pipeline.bench.workload import read_bodies
from serving.core.outputs import BackgroundOutput
from serving.core.request import Request
from serving.engine.engine import Engine
from training.data.practice import Practice

PASSES_BETWEEN_ARRIVALS = 8


def seconds_to_first_token(engine: Engine, request: Request) -> float:
    """Serve a request's first token, with no cached prefix."""
    name, sampling = uuid.uuid4().hex, replace(request.sampling, max_tokens=1)
    started_at = time.perf_counter()
    engine.add(
        engine.prepare(replace(request, id=name, sampling=sampling, learn=False, cache_salt=name))
    )
    while name in engine.seqs:
        engine.step()
    return time.perf_counter() - started_at


def run(config: Config, file: str, count: int) -> None:
    model = BenchModel(with_cache_tokens(config, 8192))
    traces: list[Trace] = []
    busy = model.llm(PLAIN, on_trace=lambda trace, *_: traces.append(trace))
    idle = model.llm(PLAIN)
    requests = model.requests(read_bodies(file, count), temperature=0)
    busy.run(*requests)
    arrivals = cycle(requests)
    delays = []

    def run_practice(practice: list[Request]) -> list[BackgroundOutput | None]:
        jobs = busy.core.background.replace(practice)
        passes = 0
        while busy.engine.seqs:
            started_at = time.perf_counter()
            busy.engine.step()
            if passes % PASSES_BETWEEN_ARRIVALS == 0:
                request, waited = next(arrivals), time.perf_counter() - started_at
                waited += seconds_to_first_token(busy.engine, request)
                delays.append(waited - seconds_to_first_token(idle.engine, request))
            passes += 1
        return [job.result() for job in jobs]

    if not Practice(run_practice, model.checkpoint.eos).generate(traces):
        raise UserError("the engine could run none of the practice requests")
    print(
        f"{len(delays)} requests got their first token a median of"
        f" {1e3 * statistics.median(delays):.0f} ms later, and at most {1e3 * max(delays):.0f} ms"
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = BenchmarkParser(__doc__)
    parser.add_argument("file", metavar="REQUESTS.jsonl")
    parser.add_argument("--requests", type=at_least(1), default=16)
    options, _, config = parser.parse_with_config(argv)
    run(config, options.file, options.requests)


if __name__ == "__main__":
    run_as_script(main)
