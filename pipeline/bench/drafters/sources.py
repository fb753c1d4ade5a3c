"""What a learned drafter adds, on bare engines that take turns step by step.

python -m pipeline.bench.drafters.sources SAVED EVAL.jsonl WARM.jsonl [KEY=VALUE ...]

SAVED comes from `pipeline.bench.drafters.learning`, with the same keys. The index of past replies is
filled from its lessons. The token table, the calibration and the tuner learn only from the last
few requests of WARM, so they are weaker than a server's. Nothing learns from EVAL.
"""

import pickle
import sys
from dataclasses import replace
from pathlib import Path

from pipeline.bench.drafters.learning import job_of
from pipeline.bench.engine.floor import duel
from pipeline.bench.model import Subject, bodies
from pipeline.cli.config import load_config
from tests.support.engines import CheckedLLM

FREE = ("request", "history", "table")
WARM_REQUESTS = 8


def main(saved, eval_file, warm_file, *overrides):
    config = load_config(list(overrides))
    subject, (drafter, lessons) = Subject(config=config), pickle.loads(Path(saved).read_bytes())
    draft = config.draft
    if draft.model:
        cases = {"untrained": (draft, None), "trained": (draft, drafter)}
    else:
        cases = {"no head": (replace(draft, sources=FREE), None), "default": (draft, drafter)}
    if not draft.tune and not draft.model:
        cases["head alone"] = replace(draft, sources=("head",)), drafter

    def requests(some, temperature, **options):
        options |= {"temperature": temperature}
        return [subject.request(body | options | {"seed": i}) for i, body in enumerate(some)]

    def llm(draft):
        shared = {
            "on": subject.target,
            "drafter_spec": subject.model.drafter_spec,
            "cache_tokens": 4096,
        }
        return CheckedLLM(subject.checkpoint, subject.vocabulary.decode, draft, **shared)

    engines = {"plain": llm(replace(draft, sources=())).engine} if draft.tune else {}
    warm = bodies(warm_file)[-min(config.limit or WARM_REQUESTS, WARM_REQUESTS) :]
    for name, (own, version) in cases.items():
        engines[name] = (each := llm(own)).engine
        each.swap(version)
        for trace in lessons:
            for source in each.engine.speculator.proposers:
                source.learn(job_of(trace, None))
        heats = config.temperature or [0]
        for i, temperature in enumerate(heats):
            for request in requests(warm[i :: len(heats)], temperature):
                each.run(request)
    for temperature in config.temperature or [0]:
        exam = requests(bodies(eval_file, config.eval_limit), temperature, learn=False)
        exam = [replace(request, cache_salt=request.id) for request in exam]
        before = [engine.counts.copy() for engine in engines.values()]
        seconds = duel(list(engines.values()), [exam] * len(engines), 1, decoding_only=True)
        for (name, engine), old, own in zip(engines.items(), before, seconds, strict=True):
            counts = engine.counts - old
            tokens, drafted = (counts[key] / counts["passes"] for key in ("tokens", "drafted"))
            print(
                f"temperature {temperature:g}, {name}: {tokens:.2f} tokens a pass"
                f" in {1 + drafted:.1f} rows, {seconds[0] / own:.2f} times the first,"
                f" {counts['tokens'] / own:.1f} a second",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
