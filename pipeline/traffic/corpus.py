"""Reads and tokenizes the files that `draft.corpus` names."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from conf.documents import read_text
from conf.errors import UserError
from pipeline.paths import absolute
from serving.spec_decode.context import Corpus
from serving.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

SEPARATOR = -1  # matches no token, so no draft runs from one text into the next
MAX_TOKENS = 1 << 24
MAX_FILE_BYTES = 64 << 20


def as_corpus(texts: Iterable[Sequence[int] | Corpus]) -> Corpus:
    """Join tokenized texts, with a separator on both sides of each."""
    separator = np.array([SEPARATOR], np.int32)
    parts = [separator]
    for text in texts:
        parts += [np.asarray(text, np.int32), separator]
    return np.concatenate(parts)


def read_corpus(name: str, tokenizer: Tokenizer) -> Corpus:
    """Read one file, or all the files in a folder but those that are hidden or are not text."""
    path = absolute(name)
    if not path.exists():
        raise UserError(f"draft.corpus: there is no {name}")
    texts = []
    num_tokens = 0
    skipped = 0
    for file in _visible_files(path) if path.is_dir() else [path]:
        try:
            text = _read_file(file)
        except UserError:
            if file == path:
                raise
            skipped += 1
            continue
        tokens = tokenizer.encode(text, add_special_tokens=False)
        texts.append(np.array(tokens, np.int32))
        num_tokens += len(tokens)
        if num_tokens > MAX_TOKENS:
            raise UserError(f"draft.corpus: {name} has over {MAX_TOKENS:,} tokens; name less of it")
    if not num_tokens:
        raise UserError(f"draft.corpus: {name} holds no text")
    log.info(
        "Read %d tokens of %s, and skipped %d files that are not text", num_tokens, name, skipped
    )
    return as_corpus(texts)


def _visible_files(root: Path) -> Iterator[Path]:
    for folder, subfolders, files in os.walk(root):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (Path(folder, name) for name in sorted(files) if not name.startswith("."))


def _read_file(file: Path) -> str:
    if not file.is_file() or file.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"draft.corpus: {file} is not a file of under {MAX_FILE_BYTES >> 20} MiB")
    text = read_text(file, "draft.corpus")
    if "\0" in text:
        raise UserError(f"draft.corpus: {file} is not text")
    return text
