"""Perplexity in each precision, on the language reference that ships with Python.

python -m pipeline.bench.engine.precision
"""

from pydoc_data.topics import topics

import torch

from pipeline.bench.model import Subject
from serving.core.batch import PAGE_SIZE, ForwardBatch, Segment
from serving.ops.cpu.backend import instruction_sets

WINDOW, WINDOWS = 512, 16


def scores(subject):
    """The loss at each token, and the token that the model liked best."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    tokens = subject.model.served.tokenizer.encode(text, False)
    cache, losses, best = subject.target.new_cache(WINDOW // PAGE_SIZE, WINDOW), [], []
    for start in range(0, len(tokens) // WINDOWS * WINDOWS, len(tokens) // WINDOWS):
        window = tokens[start : start + WINDOW + 1]
        segment = Segment(range(WINDOW // PAGE_SIZE), 0, WINDOW, WINDOW)
        logits, _ = subject.target.forward(
            ForwardBatch(window[:-1], [segment], range(WINDOW)), cache
        )
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(window[1:])))
        best.append(logits.argmax(1))
    return torch.stack(losses).mean().exp(), torch.cat(best)


def main():
    fastest, reference = instruction_sets()[0], None
    float32 = next(name for name in instruction_sets() if name != "avx512bf16")
    for backend, int8 in dict.fromkeys([(float32, False), (fastest, False), (fastest, True)]):
        perplexity, best = scores(Subject(backend, int8))
        reference = best if reference is None else reference
        agree, name = (best == reference).float().mean(), backend + ", int8" * int8
        print(f"{name:16} {perplexity:7.3f}, the same best token {agree:.1%}")


if __name__ == "__main__":
    main()
