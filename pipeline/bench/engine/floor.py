"""What speculation costs where it has little to gain.

    python -m pipeline.bench.engine.floor REQUESTS.jsonl

Two bare engines serve the same requests, taking turns step by step. The speculating one starts
from nothing, and pays for its learning.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from conf.schema import Config, DraftConfig
from pipeline.bench.cli import BenchmarkParser, at_least, run_as_script
from pipeline.bench.engine.random_weights import random_head
from pipeline.bench.harness import EngineRun, TextMatch, race
from pipeline.bench.model import PLAIN, BenchModel, with_cache_tokens
from pipeline.bench.workload import Body, read_bodies
from serving.models.draft.drafter import DrafterSpec, DrafterWeights

REQUESTS_BY_CLIENTS = {1: 16, 4: 48, 16: 128}
WORD_IDS = range(2000, 30000)  # in a large vocabulary, these are mostly whole words


@dataclass(frozen=True)
class Case:
    name: str
    bodies: list[Body]
    draft: DraftConfig
    drafter: DrafterWeights | None = None
    spec: DrafterSpec | None = None  # by default, with the sibling and the target's copy


def run(config: Config, file: str, *, loads: Sequence[int], max_requests: int) -> None:
    greedy = [body | {"temperature": 0} for body in read_bodies(file, max_requests)]
    model = BenchModel(with_cache_tokens(config, 8192))
    cases = [
        Case("control", greedy, PLAIN),
        Case("cold", greedy, DraftConfig()),
        Case("unpredictable", random_prompts(model, max_requests), DraftConfig()),
        Case(
            "useless head",
            greedy,
            DraftConfig(("head",)),
            random_head(model.checkpoint),
            DrafterSpec(model.checkpoint),
        ),
    ]
    print("               clients  tokens a pass  rows a pass  x plain")
    for case in cases:
        for clients in loads:
            requests = model.requests(case.bodies[: REQUESTS_BY_CLIENTS[clients]])
            untraced = [replace(request, learn=False) for request in requests]
            plain = EngineRun(model.llm(PLAIN), untraced, clients)
            # A sink, so that it gathers each reply's features as a server's engine does.
            llm = model.llm(case.draft, drafter_spec=case.spec, on_trace=lambda *trace: None)
            if case.drafter:
                llm.swap(case.drafter)
            tried = EngineRun(llm, requests, clients)
            race(plain, tried)
            TextMatch.of(tried.replies, plain.replies).require_all(case.name)
            print(
                f"{case.name:14} {clients:7} {tried.counts.tokens_per_pass:14.2f}"
                f" {tried.counts.rows_per_pass:12.2f} {plain.seconds / tried.seconds:8.3f}"
            )


def random_prompts(model: BenchModel, count: int) -> list[Body]:
    """Make prompts of random words, after which a small model's sampled text goes anywhere."""
    vocab_size = model.checkpoint.spec.vocab_size
    ids = WORD_IDS if vocab_size >= WORD_IDS.stop else range(vocab_size)
    rng = random.Random(0)
    prompts = [model.tokenizer.decode(rng.choices(ids, k=12)) for _ in range(count)]
    sampling = {"temperature": 1, "max_tokens": 96, "ignore_eos": True}
    return [{"messages": [{"role": "user", "content": prompt}], **sampling} for prompt in prompts]


def main(argv: Sequence[str] | None = None) -> None:
    parser = BenchmarkParser(__doc__)
    parser.add_argument("file", metavar="REQUESTS.jsonl")
    parser.add_argument(
        "--max-requests",
        type=at_least(1),
        default=max(REQUESTS_BY_CLIENTS.values()),
        help="at any one load",
    )
    loads = list(REQUESTS_BY_CLIENTS)
    parser.add_argument("--clients", type=int, nargs="+", choices=loads, default=loads)
    options, _, config = parser.parse_with_config(argv)
    run(config, options.file, loads=options.clients, max_requests=options.max_requests)


if __name__ == "__main__":
    run_as_script(main)
