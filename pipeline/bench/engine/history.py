"""Drafting time and memory as the history index and the token table grow.

    python -m pipeline.bench.engine.history REQUESTS.jsonl

The file's prompts stand in for replies. Each time that they run out their tokens are renumbered,
so the history never stops meeting new text.
"""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

from conf.schema import Config
from pipeline.bench.cli import BenchmarkParser, at_least, run_as_script
from pipeline.bench.memory import resident_bytes
from pipeline.bench.model import BenchModel
from pipeline.bench.proposers import make_sequence, proposer_context
from pipeline.bench.workload import Body, read_bodies
from serving.core.outputs import Logprobs
from serving.core.tree import Tree
from serving.ops.memory import release_freed_memory
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.factory import build_policy, build_proposer
from serving.spec_decode.proposer import Proposer
from serving.spec_decode.proposers.suffix import HistorySuffixProposer
from serving.spec_decode.proposers.token_table import TokenTableProposer
from serving.spec_decode.speculator import MIN_WEIGHT

TIMED_REPLIES = 40
RENUMBERING_STRIDE = 997


@dataclass(frozen=True)
class CertainOutput:
    """A `SamplerOutput` for a tree of one row, from a target that is sure of the next token."""

    next_token: int

    def token(self, row: int) -> int:
        return self.next_token

    def logprobs(self, row: int, token: int) -> Logprobs:
        raise NotImplementedError("no proposer reads logprobs")

    def likeliest(self, row: int) -> dict[int, float]:
        return {self.next_token: 1.0}


def run(config: Config, file: str, *, sizes: Sequence[int]) -> None:
    bodies = read_bodies(file)
    model = BenchModel(config)
    replies = endless_replies(model, bodies)
    next(replies)  # tokenizes the file, before the memory is read
    ctx = proposer_context(config, config.draft, model.drafter_spec, model.target)
    history, table = build_proposer("history", ctx), build_proposer("table", ctx)
    assert isinstance(history, HistorySuffixProposer) and isinstance(table, TokenTableProposer)
    idle = _used_memory()
    seen = 0
    print("tokens seen  indexed  table entries  memory MB  drafting ms a step")
    for size in sizes:
        while seen < size:
            seq = make_sequence([1])
            for token in next(replies):
                table.observe(Tree(seq), CertainOutput(token))
                seq.tokens.append(token)
            history.learn(seq)
            seen += seq.generated
        unseen = list(islice(replies, TIMED_REPLIES))
        seconds = drafting_seconds(ctx, [history, table], unseen)
        memory_mb = (_used_memory() - idle) / 1e6
        print(
            f"{seen:11} {history.tokens:8} {table.entries:14} {memory_mb:10.0f}"
            f" {seconds * 1e3:19.3f}"
        )


def endless_replies(model: BenchModel, bodies: Sequence[Body]) -> Iterator[list[int]]:
    texts = [model.tokenizer.encode(body["messages"][-1]["content"], False) for body in bodies]
    vocab_size = model.checkpoint.spec.vocab_size
    for shift in count(0, RENUMBERING_STRIDE):
        for text in texts:
            yield [(token + shift) % vocab_size for token in text]


def drafting_seconds(
    ctx: ProposerContext, proposers: list[Proposer], texts: list[list[int]]
) -> float:
    """Measure the mean time to grow one tree, over every place in the texts."""
    policy = build_policy("merged", ctx)
    trees = [Tree(make_sequence(text[:end])) for text in texts for end in range(1, len(text))]
    steps = len(trees)
    started_at = time.perf_counter()
    while trees:  # each is freed once it is grown, as in an engine
        policy.grow([trees.pop()], proposers, ctx.config.max_rows, MIN_WEIGHT)
    return (time.perf_counter() - started_at) / steps


def _used_memory() -> int:
    release_freed_memory()
    return resident_bytes(os.getpid())


def main(argv: Sequence[str] | None = None) -> None:
    parser = BenchmarkParser(__doc__)
    parser.add_argument("file", metavar="REQUESTS.jsonl")
    parser.add_argument(
        "--tokens",
        type=at_least(1),
        nargs="+",
        default=[30_000, 300_000, 3_000_000],
        help="report after seeing this many",
    )
    options, _, config = parser.parse_with_config(argv)
    run(config, options.file, sizes=options.tokens)


if __name__ == "__main__":
    run_as_script(main)
