"""A drafter's learning curve, from the real trainer and gate.

    python -m pipeline.bench.drafters.learning CACHE EVAL.jsonl[,...] LEARN.jsonl:FROM-TO...

Each LEARN is one stage of traffic. After each, the promoted drafter is scored along the target's
greedy replies to EVAL, which nothing learns from. With out=FILE, the last one is saved for
`pipeline.bench.drafters.sources`.
"""

import argparse
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from conf.schema import Config, DraftConfig
from datastore.records import Trace
from pipeline.bench.cli import BenchmarkParser, comma_separated, run_as_script
from pipeline.bench.drafters.offline_trainer import offline_trainer
from pipeline.bench.drafters.recordings import SavedDrafter, recorded_examples
from pipeline.bench.model import BenchModel, with_cache_tokens
from pipeline.bench.proposers import (
    finished_sequence,
    likeliest_token,
    proposer_context,
    started_sequence,
)
from pipeline.paths import output_path
from serving.core.tree import Tree
from serving.models.draft.drafter import DrafterWeights
from serving.spec_decode.proposers.draft_model import DraftModelProposer
from training.data.example import Example
from training.evaluation import CHAIN_DEPTH, count_accepted
from training.recipes.base import build_recipe

MAX_PIECES = 3  # of a draft model's, that are looked at for one token of the target's


class Stage(NamedTuple):
    """The requests of a file from `start` up to `end`."""

    file: str
    start: int
    end: int

    @classmethod
    def parse(cls, text: str) -> "Stage":
        found = re.fullmatch(r"(.+):(\d+)-(\d+)", text)
        if not found or int(found[2]) >= int(found[3]):
            raise argparse.ArgumentTypeError(f"{text!r} is not like learn.jsonl:0-100")
        return cls(found[1], int(found[2]), int(found[3]))

    @property
    def label(self) -> str:
        return f"{Path(self.file).name}:{self.start}-{self.end}"


def run(config: Config, cache: Path, eval_files: Sequence[str], stages: Sequence[Stage]) -> None:
    out = output_path(config.out) if config.out else None
    model = BenchModel(with_cache_tokens(config, 8192))
    eval_sets = {
        Path(file).stem: recorded_examples(model, cache, file, config.eval_limit)
        for file in eval_files
    }
    learned: list[Trace] = []

    def report(label: str, drafter: DrafterWeights | None, draft: DraftConfig) -> None:
        for name, eval_set in eval_sets.items():
            if model.drafter_spec.small:
                figures = f"{score_draft_model(model, draft, drafter, learned, eval_set):.3f}"
            else:
                assert drafter is not None
                first_token, tokens_per_pass = score_head(model, drafter, eval_set)
                figures = f"{first_token:.3f}, tokens a pass of a chain {tokens_per_pass:.2f}"
            print(f"{label}, on {name}: first token {figures}", flush=True)

    if model.drafter_spec.small:
        report("untrained, direct", None, replace(config.draft, mapping="direct"))
        if not _shares_vocabulary(model):
            report("untrained, string", None, replace(config.draft, mapping="string"))
    if not stages:
        return
    seconds = 0.0
    with offline_trainer(model.drafter_spec, config) as trainer:
        for stage in stages:
            examples = recorded_examples(model, cache, stage.file, stage.end)[stage.start :]
            learned += [example.trace for example in examples]
            started_at = time.monotonic()
            status = trainer.train_on(examples)
            seconds += time.monotonic() - started_at
            print(f"{seconds:.0f} s of training: {status}")
            if trainer.drafter:
                report(stage.label, trainer.drafter, config.draft)
            if out:
                SavedDrafter(trainer.drafter, learned).save(out)


class HeadScores(NamedTuple):
    first_token: float  # the share of places at which its likeliest token is the target's
    tokens_per_pass: float  # of the gate's chain, started at every place


def score_head(model: BenchModel, head: DrafterWeights, eval_set: Sequence[Example]) -> HeadScores:
    """Score a head as the gate does."""
    kind = model.drafter_spec.kind_of(head.target)
    evaluate = build_recipe(kind, model.config.train).evaluator(kind.open(head))
    ranks = [evaluate(example, CHAIN_DEPTH) for example in eval_set]
    places = sum(example.size for example in eval_set)
    first_tokens = sum(count_accepted(each[:, :1]) for each in ranks)
    chain_tokens = sum(map(count_accepted, ranks))
    return HeadScores(first_tokens / places, 1 + chain_tokens / places)


def score_draft_model(
    model: BenchModel,
    draft: DraftConfig,
    drafter: DrafterWeights | None,
    learned: Sequence[Trace],
    eval_set: Sequence[Example],
) -> float:
    """Measure how often the serving code's likeliest token is the target's, over every place."""
    one_piece = _shares_vocabulary(model) or draft.mapping == "direct"
    draft = replace(draft, model_depth=1 if one_piece else MAX_PIECES)
    ctx = proposer_context(model.config, draft, model.drafter_spec, model.target)
    proposer = DraftModelProposer(ctx)
    proposer.swap(proposer.prepare(drafter), None)
    for trace in learned:
        proposer.learn(finished_sequence(trace))
    texts = {started_sequence(each.trace): each.trace.tokens for each in eval_set}
    hits = places = 0
    while seqs := [seq for seq, text in texts.items() if len(seq.tokens) < len(text)]:
        proposals = proposer.propose([Tree(seq).root for seq in seqs])
        for seq, proposal in zip(seqs, proposals, strict=True):
            true_token = texts[seq][len(seq.tokens)]
            if likeliest_token(proposal) == true_token:
                hits += 1
            places += 1
            seq.tokens.append(true_token)
    return hits / places


def _shares_vocabulary(model: BenchModel) -> bool:
    return bool((model.drafter_spec.vocab_mapper.direct >= 0).all())


def main(argv: Sequence[str] | None = None) -> None:
    parser = BenchmarkParser(__doc__)
    parser.add_argument("cache", type=Path, metavar="CACHE", help="keeps the target's traces")
    parser.add_argument("eval_files", type=comma_separated, metavar="EVAL.jsonl[,...]")
    parser.add_argument("stages", type=Stage.parse, nargs="*", metavar="LEARN.jsonl:FROM-TO")
    options, _, config = parser.parse_with_config(argv)
    run(config, options.cache, options.eval_files, options.stages)


if __name__ == "__main__":
    run_as_script(main)
