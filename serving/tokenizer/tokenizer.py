"""The model's tokenizer and chat template."""

import inspect
import re
from pathlib import Path
from typing import Any

import tokenizers
from jinja2 import TemplateError
from transformers import AutoTokenizer

from conf.errors import UserError
from serving.tokenizer.token_bytes import TokenBytes


class ChatTemplateError(Exception):
    def __init__(self, message: str, param: str) -> None:
        super().__init__(message)
        self.param = param  # the request's field that is at fault


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        if not any(
            (folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
        ):
            raise UserError(f"{folder} has no tokenizer.json")
        try:
            self._full = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._fast: tokenizers.Tokenizer = self._full.backend_tokenizer
        except Exception as error:  # each kind of tokenizer fails in its own way
            raise UserError(f"cannot load the tokenizer in {folder}: {error}") from None
        self._fast.no_truncation()
        self._fast.no_padding()
        self.eos: int | None = self._full.eos_token_id
        self.longest_token = max(map(len, self._fast.get_vocab()))
        self.token_bytes = TokenBytes(self._fast)

    def serialise(self) -> str:
        return self._fast.to_str()

    def encode(self, text: str, special: bool) -> list[int]:
        # The batch form releases the GIL, so a long prompt does not hold up other streams.
        return self._fast.encode_batch_fast([text], add_special_tokens=special)[0].ids

    def decode(self, tokens: list[int]) -> str:
        return self._fast.decode(tokens, skip_special_tokens=False)

    def render_chat(
        self, messages: list[dict[str, Any]], variables: dict[str, Any], **options: Any
    ) -> str:
        """`variables` are a client's, and `options` are transformers'."""
        if not (options.get("chat_template") or self._full.chat_template):
            raise ChatTemplateError(
                "this model has no chat template; use /v1/completions", "messages"
            )
        if variables:
            source = self._full.get_chat_template(options["chat_template"], options["tools"])
            # transformers takes its own options the same way, and one of those is the template.
            own = {"messages", *inspect.signature(self._full.apply_chat_template).parameters}
            if unread := variables.keys() - (set(re.findall(r"\w+", source)) - own):
                message = f"chat_template_kwargs: the template takes no {min(unread)[:64]!r}"
                raise ChatTemplateError(message, "chat_template_kwargs")
        try:
            return self._full.apply_chat_template(messages, tokenize=False, **variables, **options)
        except Exception as error:  # a template is a program, and fails in any way
            raise ChatTemplateError(
                f"the model's chat template refused: {error}", "messages"
            ) from None

    def check_template(self, template: str) -> None:
        try:
            self._full.apply_chat_template(
                [{"role": "user", "content": "?"}], chat_template=template, tokenize=False
            )
        except TemplateError as error:
            raise UserError(f"api.chat_template: {error}") from None
