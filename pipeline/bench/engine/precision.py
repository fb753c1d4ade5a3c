"""Perplexity in each precision, on the language reference that ships with Python.

    python -m pipeline.bench.engine.precision

The first line computes in float32, and the others' best tokens are compared with its.
"""

from collections.abc import Sequence
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor

from conf.errors import UserError
from conf.schema import Config
from pipeline.bench.cli import BenchmarkParser, at_least, run_as_script
from pipeline.bench.model import BenchModel
from serving.core.batch import ForwardBatch, Segment, pages_for
from serving.models.causal_lm import CausalLM
from serving.ops.cpu.backend import CpuBackend, instruction_sets
from serving.ops.select import usable_cores


class Precision(NamedTuple):
    instruction_set: str
    int8: bool


class Scores(NamedTuple):
    perplexity: float
    best_tokens: Tensor  # the likeliest at each position


def run(config: Config, *, windows: int, window_length: int) -> None:
    model = BenchModel(config)
    spec = model.checkpoint.spec
    if window_length > spec.context:
        raise UserError(f"--window-length is more than the model's {spec.context} tokens")
    tokens = model.tokenizer.encode(language_reference(), False)
    stride = len(tokens) // windows
    if stride <= window_length:
        raise UserError(f"the text has {len(tokens)} tokens, too few for such windows")
    samples = [tokens[i * stride : i * stride + window_length + 1] for i in range(windows)]
    torch.set_num_threads(1)  # idle torch threads would spin on the kernels' cores
    reference = None
    for name, int8 in _precisions():
        backend = CpuBackend(name, config.engine.threads or usable_cores())
        scores = score(CausalLM(model.checkpoint, backend, int8=int8), samples)
        reference = reference or scores
        agreement = (scores.best_tokens == reference.best_tokens).float().mean()
        label = f"{name}, int8" if int8 else name
        print(f"{label:16} {scores.perplexity:7.3f}, the same best token {agreement:.1%}")


def language_reference() -> str:
    """Return some 400,000 characters of English that every Python has."""
    return " ".join(" ".join(topics[name] for name in sorted(topics)).split())


def score(target: CausalLM, samples: Sequence[list[int]], skip: int = 0) -> Scores:
    """Predict each token after the first, but for `skip` of them, in samples of equal length."""
    length = len(samples[0]) - 1
    pages = pages_for(length)
    cache = target.new_cache(pages, length)
    segment = Segment(range(pages), start=0, count=length, trunk=length)
    losses = []
    best_tokens = []
    for sample in samples:
        logits, _ = target.forward(ForwardBatch(sample[:-1], [segment], range(skip, length)), cache)
        expected = torch.tensor(sample[skip + 1 :], device=logits.device)
        losses.append(torch.nn.functional.cross_entropy(logits.float(), expected))
        best_tokens.append(logits.argmax(1))
    return Scores(torch.stack(losses).mean().exp().item(), torch.cat(best_tokens))


def _precisions() -> list[Precision]:
    """List this processor's fastest float32 kernels, its fastest of all, and those with int8."""
    fastest = instruction_sets()[0]
    float32 = next(name for name in instruction_sets() if name != "avx512bf16")
    precisions = [Precision(float32, False), Precision(fastest, False), Precision(fastest, True)]
    return list(dict.fromkeys(precisions))


def main(argv: Sequence[str] | None = None) -> None:
    parser = BenchmarkParser(__doc__)
    parser.add_argument("--windows", type=at_least(1), default=16, help="spread over the text")
    parser.add_argument("--window-length", type=at_least(1), default=512, help="in tokens")
    options, _, config = parser.parse_with_config(argv)
    run(config, windows=options.windows, window_length=options.window_length)


if __name__ == "__main__":
    run_as_script(main)
