"""Perplexity on a text file, by llama.cpp's method, so that it compares with `llama-perplexity`.

    python -m pipeline.bench.engine.perplexity TEXT model=FILE.gguf [--context 512] [--chunks 8]

The text is cut into chunks of one context each. Only a chunk's second half is scored, so that every
token has at least half a context before it. The options are llama.cpp's `-c` and `--chunks`.
"""

from collections.abc import Sequence
from pathlib import Path

from conf.documents import read_text
from conf.errors import UserError
from conf.schema import Config
from pipeline.bench.cli import BenchmarkParser, at_least, run_as_script
from pipeline.bench.engine.precision import score
from pipeline.bench.model import BenchModel
from serving.tokenizer.tokenizer import Tokenizer


def run(config: Config, file: Path, *, context: int, max_chunks: int | None) -> None:
    text = read_text(file, "TEXT")
    model = BenchModel(config)
    if context > model.checkpoint.spec.context:
        limit = model.checkpoint.spec.context
        raise UserError(f"--context is more than the model's {limit} tokens")
    chunks = chunks_of(text, model.tokenizer, context)[:max_chunks]
    if not chunks:
        raise UserError(f"{file} has fewer tokens than one context of {context}")
    scores = score(model.target, chunks, skip=context // 2)
    print(
        f"Perplexity {scores.perplexity:.4f} over {len(scores.best_tokens)} tokens,"
        f" in {len(chunks)} chunks of {context}"
    )


def chunks_of(text: str, tokenizer: Tokenizer, length: int) -> list[list[int]]:
    """Cut a text into whole chunks. A model's start token, if any, replaces the first of each."""
    start = tokenizer.encode("", True)[:1]
    tokens = start + tokenizer.encode(text, False)
    ends = range(length, len(tokens) + 1, length)
    return [start + tokens[end - length + len(start) : end] for end in ends]


def main(argv: Sequence[str] | None = None) -> None:
    parser = BenchmarkParser(__doc__)
    parser.add_argument("file", type=Path, metavar="TEXT")
    parser.add_argument("--context", type=at_least(4), default=512, help="a chunk's tokens")
    parser.add_argument("--chunks", type=at_least(1), help="score only so many")
    options, _, config = parser.parse_with_config(argv)
    run(config, options.file, context=options.context, max_chunks=options.chunks)


if __name__ == "__main__":
    run_as_script(main)
