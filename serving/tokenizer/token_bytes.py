"""A tokenizer's tokens as bytes, which is the only form in which two vocabularies compare."""

import re

from tokenizers import Tokenizer

# Byte-level BPE writes each byte as a visible character: itself, or the next one from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
BYTE_OF = {chr(b): b for b in _VISIBLE} | {chr(256 + i): b for i, b in enumerate(_HIDDEN)}

# SentencePiece's marks.
BYTE_FALLBACK = re.compile("<0x([0-9A-F]{2})>")
SPACE = "\u2581"


class TokenBytes:
    """Gives the bytes that a token stands for."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._byte_level = "ByteLevel" in repr(tokenizer.decoder)
        self._added = set(tokenizer.get_added_tokens_decoder())

    def __call__(self, token: int) -> bytes:
        piece = self._tokenizer.id_to_token(token) or ""  # a padded vocabulary has unused ids
        if token in self._added:
            return piece.encode()
        if self._byte_level:
            return bytes(BYTE_OF[character] for character in piece)
        if fallback := BYTE_FALLBACK.fullmatch(piece):
            return bytes.fromhex(fallback[1])
        return piece.replace(SPACE, " ").encode()


class ByteVocabulary:
    """Converts between tokens and raw bytes, which need not be whole characters."""

    def __init__(self, tokenizer: str, size: int, *, literal: bool = False) -> None:
        """`tokenizer` is serialised. With `literal`, a special token's name is ordinary text."""
        self._tokenizer = Tokenizer.from_str(tokenizer)
        self._tokenizer.encode_special_tokens = literal
        added = self._tokenizer.get_added_tokens_decoder()
        self.special_ids = {id_ for id_, token in added.items() if token.special and id_ < size}
        self.token_bytes = list(map(TokenBytes(self._tokenizer), range(size)))
        self.ids = {
            text: token
            for token, text in enumerate(self.token_bytes)
            if text and not (literal and token in self.special_ids)
        }

    def decode(self, tokens: tuple[int, ...]) -> bytes:
        return b"".join(self.token_bytes[token] for token in tokens)

    def encode(self, text: bytes) -> tuple[int, ...]:
        """Tokenize as the tokenizer would, or by longest match if that changes the bytes.

        The tokenizer may add a space, normalise the text, or meet half a character.
        """
        encoded = self._tokenizer.encode(text.decode(errors="ignore"), add_special_tokens=False)
        tokens = tuple(token for token in encoded.ids if token < len(self.token_bytes))
        return tokens if self.decode(tokens) == text else self._encode_by_longest_match(text)

    def _encode_by_longest_match(self, text: bytes) -> tuple[int, ...]:
        tokens = []
        while text:
            length = next((n for n in range(len(text), 0, -1) if text[:n] in self.ids), 0)
            if length:
                tokens.append(self.ids[text[:length]])
            text = text[length or 1 :]  # a byte that no token starts with is dropped
        return tuple(tokens)
