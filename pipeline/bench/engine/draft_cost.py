"""What a small model's draft token costs, as a share of one plain pass of the target.

    python -m pipeline.bench.engine.draft_cost REQUESTS.jsonl [--requests 6]

Two bare engines serve the same requests, taking turns step by step. One decodes plainly. The other
drafts a chain with the sibling alone, or with `draft.model` if that is given. All of its drafting
time is counted, and divided by its passes: the passes themselves, the catching up on accepted
tokens, and the building of the tree. The prefill of the prompt is left out.
"""

import sys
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

DEFAULTS = ("draft.model_depth=4", "draft.max_rows=5")


class DraftingRun(EngineRun):
    """Serves one request, and adds up the time of the steps that draft."""

    def __init__(self, llm: LLM, request: Request) -> None:
        super().__init__(llm, [request])
        self._drafter = llm.core.trained
        self.drafting = Measurement(0, 0.0)

    def step(self) -> None:
        speculator = self._engine.speculator
        counts = any(seq.generated > 1 for seq in self._seqs)  # the first draft prefills the prompt
        seconds_before, passes_before = speculator.drafting_seconds, self._drafter.passes
        super().step()
        if counts:
            seconds = speculator.drafting_seconds - seconds_before
            passes = self._drafter.passes - passes_before
            self.drafting = Measurement(
                self.drafting.tokens + passes, self.drafting.seconds + seconds
            )


def run(config: Config, file: str, *, count: int, tokens: int) -> None:
    if tokens < 3 * config.draft.max_rows + config.draft.model_depth:
        raise UserError(f"--tokens {tokens} leaves too few steps that draft")
    bodies = read_bodies(file, count)
    if len(bodies) < 2:
        raise UserError(f"{file} needs at least two requests")
    model = BenchModel(with_cache_tokens(config, 2048))
    if not (config.draft.model or model.drafter_spec.sibling):
        raise UserError("this model has no sibling; name one as draft.sibling")
    plain = model.llm(PLAIN)
    sources = config.draft.sources if config.draft.model else ("head",)
    drafting = model.llm(replace(config.draft, sources=sources, tune=False, confidence=0))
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
    names_a_model = any(each.startswith("draft.model=") for each in argv or sys.argv)
    method = ("method=osd",) if names_a_model else ()
    options, _, config = parser.parse_with_config(argv, (*method, *DEFAULTS))
    run(config, options.file, count=options.requests, tokens=options.tokens)


if __name__ == "__main__":
    run_as_script(main)
