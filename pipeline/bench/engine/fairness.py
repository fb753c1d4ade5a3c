"""How long one tenant's short request takes behind another tenant's heavy ones.

    python -m pipeline.bench.engine.fairness

A bare engine decodes plainly. The heavy load is a prompt of the whole context, or 128 choices.
Short requests arrive one after another while it lasts, each at the worst time: as a pass starts.

Then one tenant's short and long prompts are served twice, by two engines that take turns: one
orders them fairly, and the other by arrival.
"""

import random
import statistics
import time
import uuid
from collections.abc import Iterable, Sequence

from conf.errors import UserError
from conf.schema import Config
from pipeline.bench.cli import BenchmarkParser, at_least, run_as_script
from pipeline.bench.harness import EngineRun, race
from pipeline.bench.model import PLAIN, BenchModel
from serving.core.request import Request
from serving.core.sampling_params import SamplingParams
from serving.core.sequence import SequenceState
from serving.engine.engine import Engine
from serving.engine.fair_share import FairShare

SHORT_PROMPT, SHORT_REPLY = 32, 16
CHOICES = 128
PASSES_BETWEEN = 4  # two short requests
LONE_CLIENTS = 24
LONG_PROMPT, LONG_EVERY = 1024, 6


class ArrivalOrder(FairShare):
    """First come, first served."""

    def in_order(self, seqs: Iterable[SequenceState]) -> list[SequenceState]:
        return list(seqs)

    def deadline(self, seq: SequenceState) -> int:
        return 0


def run(config: Config, lone_requests: int) -> None:
    model = BenchModel(config)
    measure_short_requests(model.llm(PLAIN).engine)
    measure_lone_tenant(model, lone_requests)


def measure_short_requests(engine: Engine) -> None:
    context = engine.cache.context
    if context < 4 * (SHORT_PROMPT + SHORT_REPLY):
        raise UserError(f"a context of {context} tokens is too short")
    loads = {
        "a prompt of the whole context": [_request(engine, "heavy", context - 1, 1)],
        f"{CHOICES} choices": [_request(engine, "heavy", SHORT_PROMPT, 32) for _ in range(CHOICES)],
    }
    for name, load in loads.items():
        alone = [_short_seconds(engine) for _ in range(3)]
        for request in load:
            engine.add(engine.prepare(request))
        behind = []
        while engine.seqs:
            behind.append(_short_seconds(engine))
            for _ in range(PASSES_BETWEEN):
                if engine.seqs:
                    engine.step()
        alone += [_short_seconds(engine) for _ in range(3)]
        ratios = [seconds / statistics.median(alone) for seconds in behind]
        print(
            f"Behind {name}, {len(ratios)} short requests took a median of"
            f" {statistics.median(ratios):.1f} times as long as alone, at most {max(ratios):.1f}"
        )


def measure_lone_tenant(model: BenchModel, count: int) -> None:
    fair, unfair = model.llm(PLAIN), model.llm(PLAIN)
    engine, scheduler = fair.engine, unfair.engine.scheduler
    scheduler._shares = ArrivalOrder(scheduler.limits)
    long_prompt = min(LONG_PROMPT, engine.cache.context // 2)
    requests = [
        _request(engine, "lone", SHORT_PROMPT if number % LONG_EVERY else long_prompt, 32)
        for number in range(count)
    ]
    fairly, by_arrival = (EngineRun(llm, requests, LONE_CLIENTS) for llm in (fair, unfair))
    race(fairly, by_arrival)
    ratio = by_arrival.seconds / fairly.seconds
    print(f"One tenant alone has {ratio:.3f} of its throughput in the order of arrival")


def _short_seconds(engine: Engine) -> float:
    request = _request(engine, "short", SHORT_PROMPT, SHORT_REPLY)
    started_at = time.perf_counter()
    if engine.seqs:
        engine.step()
    engine.add(engine.prepare(request))
    while request.id in engine.seqs:
        engine.step()
    return time.perf_counter() - started_at


def _request(engine: Engine, tenant: str, prompt: int, reply: int) -> Request:
    tokens = random.choices(range(engine.target.spec.vocab_size), k=prompt)
    return Request(uuid.uuid4().hex, tokens, SamplingParams(reply), tenant=tenant, learn=False)


def main(argv: Sequence[str] | None = None) -> None:
    parser = BenchmarkParser(__doc__)
    parser.add_argument("--lone-requests", type=at_least(1), default=144)
    options, _, config = parser.parse_with_config(argv)
    run(config, options.lone_requests)


if __name__ == "__main__":
    run_as_script(main)
