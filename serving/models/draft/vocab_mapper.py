"""Translates between the target's tokens and a draft model's, which are called pieces here."""

from collections.abc import Iterable

import numpy as np

from serving.models.loader.checkpoint import Checkpoint
from serving.tokenizer.token_bytes import ByteVocabulary

NO_MATCH = -1


class VocabMapper:
    """Translates each of the target's tokens by itself, through its bytes.

    A text's pieces then only ever grow, so the draft model's KV cache is never cut back, and each
    token ends where a piece does.
    """

    def __init__(self, target: Checkpoint, small: Checkpoint, tokenizers: tuple[str, str]) -> None:
        self.target = ByteVocabulary(tokenizers[0], target.spec.vocab_size)
        self.small = ByteVocabulary(tokenizers[1], small.spec.vocab_size)
        if target.eos and small.eos:  # one end token stands for the other
            end = self.target.token_bytes[max(target.eos)]
            if end not in self.small.ids:
                self.small.token_bytes[max(small.eos)] = end
        # The token that is spelled as each piece is, and the reverse.
        self.direct = np.array([self._same_token(i) for i in range(len(self.small.token_bytes))])
        shared = np.flatnonzero(self.direct != NO_MATCH)
        self.piece_of = np.full(target.spec.vocab_size, NO_MATCH)
        self.piece_of[self.direct[shared]] = shared
        self._pieces: dict[int, tuple[int, ...]] = {
            token: (piece,)
            for token, piece in enumerate(self.piece_of.tolist())
            if piece != NO_MATCH
        }

    def pieces(self, token: int) -> tuple[int, ...]:
        """Return the draft model's pieces for a target token. Never empty."""
        if token not in self._pieces:
            self._pieces[token] = self.small.encode(self.target.token_bytes[token]) or (0,)
        return self._pieces[token]

    def translate(self, tokens: Iterable[int]) -> list[int]:
        """Return the draft model's pieces for a text of target tokens."""
        return [piece for token in tokens for piece in self.pieces(token)]

    def tokens(self, piece: int) -> tuple[int, ...]:
        """Return the target's tokens for a piece. Never empty."""
        token = int(self.direct[piece])
        if token != NO_MATCH:
            return (token,)
        return self.target.encode(self.small.token_bytes[piece]) or (0,)

    def _same_token(self, piece: int) -> int:
        """Find the token with a piece's bytes. Of several, the one with the piece's id wins."""
        text = self.small.token_bytes[piece]
        target_bytes = self.target.token_bytes
        if text and piece < len(target_bytes) and target_bytes[piece] == text:
            return piece
        return self.target.ids.get(text, NO_MATCH)
