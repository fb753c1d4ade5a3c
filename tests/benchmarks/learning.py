"""A drafter's learning curve, from the real trainer and gate.

python -m tests.benchmarks.learning CACHE EVAL.jsonl[,...] LEARN.jsonl:FROM-TO... [KEY=VALUE ...]

Each LEARN is one stage of traffic. After each, the champion replays the target's greedy replies to
EVAL, which nothing learns from. CACHE keeps the target's traces, and with out=FILE the last
champion is saved for `tests.benchmarks.sources`.
"""

import pickle
import sys
import time
from dataclasses import replace
from pathlib import Path

from pipeline.cli.config import load_config
from serving.core.sequence import Job
from serving.core.tree import Tree
from serving.distributed.executor import Ranks
from serving.kv_cache.block_manager import PagePool
from serving.spec_decode.proposers.draft_model import ModelSource
from tests.benchmarks.common import Subject
from tests.benchmarks.recordings import offline, recorded
from tests.support.engines import ask, spell
from training.recipes.registry import course_for
from training.release.gate import DEPTH


def job_of(trace, length):
    job = Job(ask(trace.prompt, len(trace.tokens)), spell)
    job.tokens = trace.tokens[:length]
    return job


def first_token_acceptance(subject, draft, drafter, lessons, exam):
    """How often the serving code's likeliest token is the target's, over every place in a reply."""
    ranks = Ranks(subject.backend)
    source = ModelSource(subject.model.blueprint, ranks, PagePool(512, True), draft)
    source.swap(source.prepare(drafter), None)
    for example in lessons:
        source.learn(job_of(example.trace, None))
    texts = {job_of(e.trace, e.trace.prompt_length + 1): e.trace.tokens for e in exam}
    hits = []
    while jobs := [job for job, tokens in texts.items() if len(job.tokens) < len(tokens)]:
        for job, opinion in zip(
            jobs, source.propose([Tree(job).root for job in jobs]), strict=True
        ):
            job.tokens.append(texts[job][len(job.tokens)])
            hits.append(
                bool(opinion) and max(opinion.chances, key=opinion.chances.get) == job.tokens[-1]
            )
    return sum(hits) / len(hits)


def main(cache, eval_files, *arguments):
    config = load_config([argument for argument in arguments if "=" in argument])
    subject, lessons, seconds = Subject(config=config), [], 0
    blueprint, files = subject.model.blueprint, eval_files.split(",")
    exams = {Path(file).stem: recorded(subject, cache, file, config.eval_limit) for file in files}
    course = course_for(blueprint, config.train)
    one_vocabulary = blueprint.small and (blueprint.bridge.direct >= 0).all()

    def figures(exam, drafter, mapping):
        if blueprint.small:
            # The first token needs a chain only as long as the runs of pieces that spell one.
            depth = 1 if one_vocabulary or mapping == "direct" else 3
            draft = replace(config.draft, mapping=mapping, model_depth=depth)
            return f"{first_token_acceptance(subject, draft, drafter, lessons, exam):.3f}"
        replay, size = course.replayer(blueprint.open(drafter)), sum(e.size for e in exam)
        first, chain = (sum(replay(e, depth) for e in exam) / size for depth in (1, DEPTH))
        return f"{first:.3f}, tokens a pass of a chain {1 + chain:.2f}"

    def report(stage, drafter, mapping=config.draft.mapping):
        for name, exam in exams.items():
            print(f"{stage}, on {name}: first token {figures(exam, drafter, mapping)}", flush=True)

    if blueprint.small:
        for mapping in ["direct"] if one_vocabulary else ["direct", "string"]:
            report(f"untrained, {mapping}", None, mapping)
    with offline(blueprint, config) as trainer:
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
