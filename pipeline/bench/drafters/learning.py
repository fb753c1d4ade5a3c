"""A drafter's learning curve, from the real trainer and gate.

python -m pipeline.bench.drafters.learning CACHE EVAL.jsonl[,...] LEARN.jsonl:FROM-TO... [KEY=VALUE ...]

Each LEARN is one stage of traffic. After each, the champion replays the target's greedy replies to
EVAL, which nothing learns from. CACHE keeps the target's traces, and with out=FILE the last
champion is saved for `pipeline.bench.drafters.sources`.
"""

import pickle
import sys
import time
from dataclasses import replace
from pathlib import Path

from pipeline.bench.drafters.recordings import offline, recorded
from pipeline.bench.model import Subject
from pipeline.cli.config import load_config
from serving.core.tree import Tree
from serving.distributed.executor import TensorParallelExecutor
from serving.kv_cache.block_manager import BlockManager
from serving.spec_decode.proposers.draft_model import DraftModelProposer
from tests.support.engines import ask, sequence_of
from training.evaluation import CHAIN_DEPTH
from training.recipes.base import build_recipe


def job_of(trace, length):
    seq = sequence_of(ask(trace.prompt, len(trace.tokens)))
    seq.tokens = trace.tokens[:length]
    return seq


def first_token_acceptance(subject, draft, drafter, lessons, exam):
    """How often the serving code's likeliest token is the target's, over every place in a reply."""
    ranks = TensorParallelExecutor(subject.backend)
    source = DraftModelProposer(subject.model.drafter_spec, ranks, BlockManager(512, True), draft)
    source.swap(source.prepare(drafter), None)
    for example in lessons:
        source.learn(job_of(example.trace, None))
    texts = {job_of(e.trace, e.trace.prompt_length + 1): e.trace.tokens for e in exam}
    hits = []
    while seqs := [seq for seq, tokens in texts.items() if len(seq.tokens) < len(tokens)]:
        for seq, proposal in zip(
            seqs, source.propose([Tree(seq).root for seq in seqs]), strict=True
        ):
            seq.tokens.append(texts[seq][len(seq.tokens)])
            hits.append(
                bool(proposal) and max(proposal.probs, key=proposal.probs.get) == seq.tokens[-1]
            )
    return sum(hits) / len(hits)


def main(cache, eval_files, *arguments):
    config = load_config([argument for argument in arguments if "=" in argument])
    subject, lessons, seconds = Subject(config=config), [], 0
    drafter_spec, files = subject.model.drafter_spec, eval_files.split(",")
    exams = {Path(file).stem: recorded(subject, cache, file, config.eval_limit) for file in files}
    recipe = build_recipe(drafter_spec, config.train)
    one_vocabulary = drafter_spec.small and (drafter_spec.vocab_mapper.direct >= 0).all()

    def figures(exam, drafter, mapping):
        if drafter_spec.small:
            # The first token needs a chain only as long as the runs of pieces that spell one.
            depth = 1 if one_vocabulary or mapping == "direct" else 3
            draft = replace(config.draft, mapping=mapping, model_depth=depth)
            return f"{first_token_acceptance(subject, draft, drafter, lessons, exam):.3f}"
        replay, size = recipe.evaluator(drafter_spec.open(drafter)), sum(e.size for e in exam)
        first, chain = (sum(replay(e, depth) for e in exam) / size for depth in (1, CHAIN_DEPTH))
        return f"{first:.3f}, tokens a pass of a chain {1 + chain:.2f}"

    def report(stage, drafter, mapping=config.draft.mapping):
        for name, exam in exams.items():
            print(f"{stage}, on {name}: first token {figures(exam, drafter, mapping)}", flush=True)

    if drafter_spec.small:
        for mapping in ["direct"] if one_vocabulary else ["direct", "string"]:
            report(f"untrained, {mapping}", None, mapping)
    with offline(drafter_spec, config) as trainer:
        for stage in (argument for argument in arguments if "=" not in argument):
            file, _, span = stage.rpartition(":")
            start, end = map(int, span.split("-"))
            lessons += (new := recorded(subject, cache, file, end)[start:])
            started = time.monotonic()
            status = trainer.teach(new)
            seconds += time.monotonic() - started
            print(f"{seconds:.0f} s of training: {status}")
            if trainer.drafter:
                report(Path(stage).name, trainer.drafter)
            if config.out:
                saved = trainer.drafter, [example.trace for example in lessons]
                Path(config.out).write_bytes(pickle.dumps(saved))


if __name__ == "__main__":
    main(*sys.argv[1:])
