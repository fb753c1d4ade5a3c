"""What a learned drafter adds, on bare engines that take turns step by step.

    python -m pipeline.bench.drafters.sources SAVED EVAL.jsonl WARM.jsonl

SAVED comes from `pipeline.bench.drafters.learning`, with the same settings. The index of past
replies is filled from the traces that it learned from. The token table, the calibration and the
tuner learn only from the last few requests of WARM, so they are weaker than a server's. Nothing
learns from EVAL.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from conf.schema import Config, DraftConfig
from datastore.records import Trace
from pipeline.bench.cli import BenchmarkParser, run_as_script
from pipeline.bench.drafters.recordings import SavedDrafter
from pipeline.bench.harness import EngineRun, TextMatch, keeps_text, race, run_alone
from pipeline.bench.model import PLAIN, BenchModel, with_cache_tokens
from pipeline.bench.proposers import finished_sequence
from pipeline.bench.workload import Body, read_bodies
from serving.llm import LLM
from serving.models.draft.drafter import DrafterWeights

UNTRAINED_SOURCES = ("request", "history", "table")
WARM_UP_REQUESTS = 8


class Variant(NamedTuple):
    draft: DraftConfig
    drafter: DrafterWeights | None


def run(config: Config, saved_file: Path, eval_file: str, warm_up_file: str) -> None:
    saved = SavedDrafter.load(saved_file)
    eval_bodies = read_bodies(eval_file, config.eval_limit)
    warm_up_count = min(config.limit or WARM_UP_REQUESTS, WARM_UP_REQUESTS)
    warm_up_bodies = read_bodies(warm_up_file)[-warm_up_count:]
    config = replace(config, temperature=config.temperature or (0,))
    model = BenchModel(with_cache_tokens(config, 4096))
    # With the tuner off, the question is acceptance, and plain decoding has none.
    llms = {"plain": model.llm(PLAIN)} if config.draft.tune else {}
    for name, variant in _variants(config.draft, saved.weights).items():
        llms[name] = _warmed_llm(model, variant, saved.traces, warm_up_bodies)

    for temperature in config.temperature:
        requests = model.requests(eval_bodies, temperature=temperature, learn=False)
        requests = [replace(request, cache_salt=request.id) for request in requests]
        runs = {name: EngineRun(llm, requests) for name, llm in llms.items()}
        race(*runs.values())
        first = next(iter(runs.values()))
        for name, each in runs.items():
            if keeps_text(config.draft, temperature):
                TextMatch.of(each.replies, first.replies).require_all(name)
            print(
                f"temperature {temperature:g}, {name}:"
                f" {each.counts.tokens_per_pass:.2f} tokens a pass"
                f" in {each.counts.rows_per_pass:.1f} rows,"
                f" {first.decode_seconds / each.decode_seconds:.2f} times the first,"
                f" {each.counts.tokens / each.decode_seconds:.1f} a second",
                flush=True,
            )


def _variants(draft: DraftConfig, drafter: DrafterWeights | None) -> dict[str, Variant]:
    if draft.model:
        return {"untrained": Variant(draft, None), "trained": Variant(draft, drafter)}
    variants = {
        "no head": Variant(replace(draft, sources=UNTRAINED_SOURCES), None),
        "default": Variant(draft, drafter),
    }
    if not draft.tune:
        variants["head alone"] = Variant(replace(draft, sources=("head",)), drafter)
    return variants


def _warmed_llm(
    model: BenchModel, variant: Variant, traces: Sequence[Trace], warm_up: Sequence[Body]
) -> LLM:
    llm = model.llm(variant.draft)
    llm.swap(variant.drafter)
    for trace in traces:
        for proposer in llm.engine.speculator.proposers:
            proposer.learn(finished_sequence(trace))
    temperatures = model.config.temperature
    for index, temperature in enumerate(temperatures):
        share = warm_up[index :: len(temperatures)]
        run_alone(llm, model.requests(share, temperature=temperature))
    return llm


def main(argv: Sequence[str] | None = None) -> None:
    parser = BenchmarkParser(__doc__)
    parser.add_argument("saved", type=Path, metavar="SAVED")
    parser.add_argument("eval_file", metavar="EVAL.jsonl")
    parser.add_argument("warm_up_file", metavar="WARM.jsonl")
    options, _, config = parser.parse_with_config(argv)
    run(config, options.saved, options.eval_file, options.warm_up_file)


if __name__ == "__main__":
    run_as_script(main)
