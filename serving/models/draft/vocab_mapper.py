"""Carries tokens between the target's vocabulary and a small model's, whose tokens are "pieces"."""

from collections.abc import Iterable

import numpy as np

from serving.models.loader.checkpoint import Checkpoint
from serving.tokenizer.token_bytes import ByteVocabulary


class VocabMapper:
    """Each of the target's tokens is translated by itself. A text's pieces then only ever grow, so
    the small model's cache is never cut back, and each token ends where a piece does."""

    def __init__(self, target: Checkpoint, small: Checkpoint, tokenizers: tuple[str, str]) -> None:
        self.target = ours = ByteVocabulary(tokenizers[0], target.spec.vocab_size)
        self.small = theirs = ByteVocabulary(tokenizers[1], small.spec.vocab_size)
        if (
            target.eos
            and small.eos
            and (end := ours.token_bytes[max(target.eos)]) not in theirs.ids
        ):
            theirs.token_bytes[max(small.eos)] = end
        # Each piece's token, or -1. Two tokens can be spelled alike, and then the same id wins.
        self.direct = np.array(
            [
                piece
                if text and ours.token_bytes[piece : piece + 1] == [text]
                else ours.ids.get(text, -1)
                for piece, text in enumerate(theirs.token_bytes)
            ]
        )
        shared = np.flatnonzero(self.direct >= 0)
        self.piece_of = np.full(target.spec.vocab_size, -1)  # the reverse
        self.piece_of[self.direct[shared]] = shared
        self._pieces: dict[int, tuple[int, ...]] = {
            token: (piece,) for token, piece in enumerate(self.piece_of.tolist()) if piece >= 0
        }

    def pieces(self, token: int) -> tuple[int, ...]:
        """At least one."""
        if token not in self._pieces:
            self._pieces[token] = self.small.encode(self.target.token_bytes[token]) or (0,)
        return self._pieces[token]

    def translate(self, tokens: Iterable[int]) -> list[int]:
        return [piece for token in tokens for piece in self.pieces(token)]

    def tokens(self, piece: int) -> tuple[int, ...]:
        """At least one."""
        if (token := int(self.direct[piece])) >= 0:
            return (token,)
        return self.target.encode(self.small.token_bytes[piece]) or (0,)
