"""What a small model's draft token costs, as a share of one plain pass of the target.

    python -m pipeline.bench.engine.draft_cost REQUESTS.jsonl draft.model=SMALL [--requests 6]

Two bare engines serve the same requests, taking turns step by step. One decodes plainly. The other
drafts chains of exactly `draft.model_depth` tokens, and all of its drafting time is counted: the
small model's passes, its catching up on accepted tokens, and the building of the tree.
"""

from collections.abc import Sequence
from dataclasses import replace

from conf.errors import UserError
from conf.schema import Config
from pipeline.bench.cli import BenchmarkParser, at_least, run_as_script
from pipeline.bench.harness import EngineRun, Measurement, TextMatch, race
from pipeline.bench.model import PLAIN, BenchModel, with_cache_tokens
from pipeline.bench.stats import format_range, speed_up, tokens_per_second
from pipeline.bench.workload import read_bodies
from serving.core.request import Request
from serving.llm import LLM

DEFAULTS = ("draft.sources=[model]", "draft.model_depth=4", "draft.max_rows=5")


class DraftingRun(EngineRun):
    """Serves one request, and adds up the time of the steps that draft a whole chain."""

    def __init__(self, llm: LLM, request: Request) -> None:
        super().__init__(llm, [request])
        self.drafting = Measurement(0, 0.0)

    def step(self) -> None:
        speculator = self._engine.speculator
        depth = speculator.config.model_depth
        # The first draft also prefills the prompt, and the last are cut short by the reply's limit.
        counts = any(seq.generated > 1 and seq.remaining > depth for seq in self._seqs)
        seconds_before = speculator.drafting_seconds
        super().step()
        if counts:
            seconds = speculator.drafting_seconds - seconds_before
            self.drafting = Measurement(
                self.drafting.tokens + depth, self.drafting.seconds + seconds
            )


def run(config: Config, file: str, *, count: int, tokens: int) -> None:
    if tokens < 3 * config.draft.max_rows + config.draft.model_depth:
        raise UserError(f"--tokens {tokens} leaves too few steps that draft a whole chain")
    bodies = read_bodies(file, count)
    if len(bodies) < 2:
        raise UserError(f"{file} needs at least two requests")
    model = BenchModel(with_cache_tokens(config, 2048))
    plain = model.llm(PLAIN)
    drafting = model.llm(replace(config.draft, tune=False, confidence=0))
    passes = []
    drafts = []
    for request in model.requests(bodies, temperature=0, max_tokens=tokens, ignore_eos=True):
        plain_run = EngineRun(plain, [request])
        drafting_run = DraftingRun(drafting, request)
        race(plain_run, drafting_run)
        TextMatch.of(drafting_run.replies, plain_run.replies).require_all("the small model")
        passes.append(plain_run.decoding)
        drafts.append(drafting_run.drafting)
    print(
        f"A draft token takes {1e3 / tokens_per_second(drafts):.2f} ms,"
        f" and a plain pass {1e3 / tokens_per_second(passes):.2f} ms:"
        f" {format_range(speed_up(passes, drafts), digits=3)} of a pass"
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = BenchmarkParser(__doc__)
    parser.add_argument("file", metavar="REQUESTS.jsonl")
    parser.add_argument("--requests", type=at_least(2), default=6)
    parser.add_argument("--tokens", type=at_least(1), default=64, help="in each reply")
    options, _, config = parser.parse_with_config(argv, DEFAULTS)
    run(config, options.file, count=options.requests, tokens=options.tokens)


if __name__ == "__main__":
    run_as_script(main)
