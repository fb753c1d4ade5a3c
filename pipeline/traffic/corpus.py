"""Reads the files that `draft.corpus` names."""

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

MOST_TOKENS = 1 << 24
MOST_BYTES = 64 << 20  # of one file


def as_corpus(texts: Iterable[Sequence[int]]) -> Corpus:
    gap = np.array([-1], np.int32)
    return np.concatenate([gap, *(part for t in texts for part in (np.array(t, np.int32), gap))])


def read_corpus(name: str, vocabulary: Tokenizer) -> Corpus:
    """In a folder, what is hidden or is not text is left out."""
    texts, size, skipped = [], 0, 0
    if not (path := absolute(name)).exists():
        raise UserError(f"draft.corpus: there is no {name}")
    for file in _files(path):
        try:
            texts.append(np.array(vocabulary.encode(_text(file), False), np.int32))
        except UserError:
            if file == path:
                raise
            skipped += 1
            continue
        if (size := size + len(texts[-1])) > MOST_TOKENS:
            raise UserError(
                f"draft.corpus: {name} has over {MOST_TOKENS:,} tokens; name less of it"
            )
    if not size:
        raise UserError(f"draft.corpus: {name} holds no text")
    log.info("Read %d tokens of %s, and skipped %d files that are not text", size, name, skipped)
    return as_corpus(text.tolist() for text in texts)


def _files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    for folder, folders, files in os.walk(path):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(folder, name) for name in sorted(files) if not name.startswith("."))


def _text(file: Path) -> str:
    if not file.is_file() or file.stat().st_size > MOST_BYTES:
        raise UserError(f"draft.corpus: {file} is not a file of under {MOST_BYTES >> 20} MiB")
    if "\0" in (text := read_text(file, "draft.corpus")):
        raise UserError(f"draft.corpus: {file} is not text")
    return text
