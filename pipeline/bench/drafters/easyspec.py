"""What EasySpec's groups cost in acceptance, and save in drafting time.

python -m pipeline.bench.drafters.easyspec CACHE EVAL.jsonl[,...] model=NAME method=osd draft.model=NAME

The serving code drafts chains along the target's greedy replies, which CACHE keeps, and moves on as
verification would. Acceptance is the accepted share of the drafted tokens. It is the same on any
number of ranks, so one measures it. With tensor_parallel=N, only the time is measured, on N Ray
actors, with the sizes taking turns.
"""

import sys
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

from pipeline.bench.drafters.learning import job_of
from pipeline.bench.drafters.recordings import recorded
from pipeline.bench.model import Subject
from pipeline.cli.config import load_config
from pipeline.launch.cluster import open_cluster, plan_placement
from serving.distributed.executor import TensorParallelExecutor
from serving.kv_cache.block_manager import BlockManager
from serving.spec_decode.proposers.draft_model import DraftModelProposer

CHAIN, SIZES = 5, (1, 2, 4)


class Uncalibrated(DraftModelProposer):
    """Keeps the approximate keys and values of accepted tokens, by making them again."""

    calibrating = True

    def _forward(self, runs, size):
        prompts = any(start < len(shadow.request.prompt) for shadow, start, _ in runs)
        return super()._forward(runs, size if self.calibrating or prompts else self.group_size)


def rounds(source, traces):
    """Drafts for all the traces at once. Yields each round's chains and accepted tokens."""
    texts = {job_of(trace, trace.prompt_length + 1): trace.tokens for trace in traces}
    while seqs := [seq for seq, text in texts.items() if len(seq.tokens) + CHAIN <= len(text)]:
        assert all(map(source._catch_up, seqs))
        accepted = 0
        for seq, steps in source._draft(seqs).items():
            ahead = texts[seq][len(seq.tokens) :]
            right = [next(iter(step)) == token for step, token in zip(steps, ahead, strict=False)]
            accepted += (count := [*right, False].index(False))
            seq.tokens += ahead[: count + 1]
        yield len(seqs), accepted
    for seq in texts:
        source.release(seq)


def acceptance(source, exams):
    for size, calibrating in [(1, True), *((n, c) for c in (True, False) for n in SIZES[1:])]:
        source.group_size, source.calibrating, found = size, calibrating, {}
        for name, traces in exams.items():
            found[name] = list(map(sum, zip(*rounds(source, traces), strict=True)))
        found["all"] = list(map(sum, zip(*found.values(), strict=True)))
        shares = ", ".join(f"{name} {b / a / CHAIN:.3f}" for name, (a, b) in found.items())
        print(f"groups of {size}, calibrated {calibrating}: {shares}", flush=True)


def drafting_time(source, traces):
    seconds = Counter()
    for trace in traces:
        next(walk := rounds(source, [trace]), None)  # the prompt
        while True:
            source.group_size = SIZES[seconds["rounds"] % len(SIZES)]
            start = time.perf_counter()
            if not next(walk, None):
                break
            seconds.update(
                {source.group_size: time.perf_counter() - start, -source.group_size: 1, "rounds": 1}
            )
    for size in SIZES:
        print(f"groups of {size}: {1000 * seconds[size] / seconds[-size]:.0f} ms a chain")


def main(cache, eval_files, *overrides):
    config = load_config(list(overrides))
    subject, draft = Subject(config=config), config.draft
    draft = replace(draft, layer_groups=SIZES, model_depth=CHAIN, confidence=0)
    exams = {
        file.rpartition("/")[2]: [
            e.trace for e in recorded(subject, cache, file, config.eval_limit)
        ]
        for file in eval_files.split(",")
    }
    with ExitStack() as open_:
        ranks = TensorParallelExecutor(subject.backend)
        if config.tensor_parallel > 1:
            layout = plan_placement(config)
            open_.enter_context(open_cluster(config))
            from actors.cluster.placement import reserve
            from actors.engine.tensor_parallel import start_ranks

            ranks = start_ranks(config.engine, 64, layout, open_.enter_context(reserve(layout)))
        source = Uncalibrated(subject.model.drafter_spec, ranks, BlockManager(512, False), draft)
        for size in SIZES[1:]:
            print(size, [group[0] for group in source.groups[size] if len(group) > 1], flush=True)
        if config.tensor_parallel > 1:
            drafting_time(source, [trace for traces in exams.values() for trace in traces])
        else:
            acceptance(source, exams)


if __name__ == "__main__":
    main(*sys.argv[1:])
