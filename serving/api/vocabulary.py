"""The model's tokenizer and chat template."""

import re
from pathlib import Path

from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from conf.errors import UserError
from serving.api.errors import ApiError

# Byte-level BPE writes each byte as a visible character: itself, or the next one from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
BYTE_OF = {chr(b): b for b in _VISIBLE} | {chr(256 + i): b for i, b in enumerate(_HIDDEN)}


class Vocabulary:
    def __init__(self, folder: Path) -> None:
        if not any(
            (folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
        ):
            raise UserError(f"{folder} has no tokenizer.json")
        try:
            self._full = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._fast: Tokenizer = self._full.backend_tokenizer
        except Exception as error:  # each kind of tokenizer fails in its own way
            raise UserError(f"cannot load the tokenizer in {folder}: {error}") from None
        self._fast.no_truncation()
        self._fast.no_padding()
        self.eos: int | None = self._full.eos_token_id
        self.longest_token = max(map(len, self._fast.get_vocab()))
        self._byte_level = "ByteLevel" in repr(self._fast.decoder)
        self._added = set(self._fast.get_added_tokens_decoder())

    def serialise(self) -> str:
        return self._fast.to_str()

    def encode(self, text: str, special: bool) -> list[int]:
        # The batch form releases the GIL, so a long prompt does not hold up other streams.
        return self._fast.encode_batch_fast([text], add_special_tokens=special)[0].ids

    def decode(self, tokens: list[int]) -> str:
        return self._fast.decode(tokens, skip_special_tokens=False)

    def token_bytes(self, token: int) -> bytes:
        piece = self._fast.id_to_token(token) or ""  # a padded output row has no token
        if token in self._added:
            return piece.encode()
        if self._byte_level:
            return bytes(BYTE_OF[character] for character in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("\u2581", " ").encode()

    def render_chat(self, messages: list[dict[str, str]]) -> str:
        if not self._full.chat_template:
            raise ApiError("this model has no chat template; use /v1/completions", "messages")
        try:
            return self._full.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except TemplateError as error:
            raise ApiError(f"the model's chat template refused: {error}", "messages") from None
