"""What speculation costs where it has little to gain.

python -m pipeline.bench.engine.floor REQUESTS.jsonl

Two bare engines serve the same requests, and whichever is behind takes the next step, so that the
machine's drift falls on both. The speculating one starts from nothing, and pays for its learning.
"""

import random
import sys
import time
from dataclasses import replace

from conf.schema import DraftConfig
from pipeline.bench.model import Subject, bodies
from tests.support.engines import CheckedLLM, drafter_of, random_head

REQUESTS = {1: 16, 4: 48, 16: 128}


def duel(engines, queues, clients, decoding_only=False):
    """The seconds that each engine takes for its requests."""
    seconds, queues = [0.0] * len(engines), [list(reversed(queue)) for queue in queues]
    before = [engine.counts["generated_tokens"] for engine in engines]
    while unfinished := [i for i, engine in enumerate(engines) if engine.seqs or queues[i]]:
        i = min(unfinished, key=lambda i: engines[i].counts["generated_tokens"] - before[i])
        start = time.perf_counter()
        while queues[i] and len(engines[i].seqs) < clients:
            engines[i].add(engines[i].prepare(queues[i].pop()))
        counted = not decoding_only or all(seq.decoding for seq in engines[i].seqs.values())
        engines[i].step()
        seconds[i] += (time.perf_counter() - start) * counted
    return seconds


def babble(vocabulary, count):
    """Prompts of random words, after which a small model's text at temperature 1 goes anywhere."""
    rng = random.Random(0)
    texts = (vocabulary.decode(rng.choices(range(2000, 30000), k=12)) for _ in range(count))
    options = {"temperature": 1, "max_tokens": 96, "ignore_eos": True}
    return [{"messages": [{"role": "user", "content": text}], **options} for text in texts]


def main(file):
    subject, most = Subject(), max(REQUESTS.values())
    checkpoint, real = (
        subject.checkpoint,
        [body | {"temperature": 0} for body in bodies(file, most)],
    )
    useless = random_head(checkpoint, 0, 4096, checkpoint.spec.intermediate_size // 4)
    cases = {
        "control": (real, DraftConfig(())),
        "cold": (real, DraftConfig()),
        "unpredictable": (babble(subject.vocabulary, most), DraftConfig()),
        "useless head": (real, DraftConfig(("head",))),
    }
    print("               clients  tokens a pass  rows a pass  x plain")
    for name, (traffic, draft) in cases.items():
        for clients, count in REQUESTS.items():
            requests = [
                subject.request(body | {"seed": i}) for i, body in enumerate(traffic[:count])
            ]
            plain, tried = (
                CheckedLLM(
                    checkpoint,
                    subject.vocabulary.decode,
                    each,
                    on=subject.target,
                    cache_tokens=8192,
                )
                for each in (DraftConfig(()), draft)
            )
            if draft.sources == ("head",):
                tried.swap(drafter_of(checkpoint, useless))
            queues = [[replace(request, learn=False) for request in requests], requests]
            base, seconds = duel([plain.engine, tried.engine], queues, clients)
            counts = tried.engine.counts
            tokens, drafted = (counts[key] / counts["passes"] for key in ("tokens", "drafted"))
            print(f"{name:14} {clients:7} {tokens:14.2f} {1 + drafted:12.2f} {base / seconds:8.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
