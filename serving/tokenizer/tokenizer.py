"""The model's tokenizer and chat template."""

import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers
from jinja2 import TemplateError
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from conf.errors import UserError
from serving.tokenizer.token_bytes import TokenBytes

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")  # any one will do


class ChatTemplateError(Exception):
    def __init__(self, message: str, param: str) -> None:
        super().__init__(message)
        self.param = param  # the request's field that is at fault


class Tokenizer:
    """Encodes and decodes with the `tokenizers` library, and renders chats with transformers."""

    def __init__(self, source: Path | PreTrainedTokenizerFast) -> None:
        """Load the tokenizer in a folder, or take one that is already built."""
        self._hf = _load(source) if isinstance(source, Path) else source
        self._backend: tokenizers.Tokenizer = self._hf.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.eos: int | None = self._hf.eos_token_id
        self.max_token_length = max(map(len, self._backend.get_vocab()))
        self.token_bytes = TokenBytes(self._backend)
        added = self._backend.get_added_tokens_decoder()
        self.added_tokens = {token.content: id_ for id_, token in added.items()}
        self.special_tokens = {token.content: id_ for id_, token in added.items() if token.special}

    def serialise(self) -> str:
        """Return tokenizer.json's text, which another process can load without transformers."""
        return self._backend.to_str()

    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def save(self, folder: Path) -> None:
        self._hf.save_pretrained(folder)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch form releases the GIL, so a long prompt does not hold up other streams.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def decode(self, tokens: list[int], skip_special_tokens: bool = False) -> str:
        return self._backend.decode(tokens, skip_special_tokens=skip_special_tokens)

    def template_source(self, template: str | None) -> str:
        """Return `template`, or else the model's own for a chat with tools, or else nothing."""
        if not (template or self._hf.chat_template):
            return ""
        return self._hf.get_chat_template(template, tools=[{}])

    def render_chat(
        self,
        messages: list[dict[str, Any]],
        *,
        template: str | None,
        tools: list[dict[str, Any]],
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        template_kwargs: dict[str, Any] | None = None,
    ) -> str:
        """Apply `template`, or else the model's own. `template_kwargs` are a client's variables."""
        if not (template or self._hf.chat_template):
            message = "this model has no chat template; use /v1/completions"
            raise ChatTemplateError(message, "messages")
        if template_kwargs:
            self._check_variables(template_kwargs)
        try:
            return self._hf.apply_chat_template(
                messages,
                chat_template=template,
                tools=tools or None,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tokenize=False,
                **template_kwargs or {},
            )
        except Exception as error:  # a template is a program, and fails in any way
            message = f"the model's chat template refused: {error}"
            raise ChatTemplateError(message, "messages") from None

    def check_template(self, template: str) -> None:
        messages = [{"role": "user", "content": "?"}]
        try:
            self._hf.apply_chat_template(messages, chat_template=template, tokenize=False)
        except TemplateError as error:
            raise UserError(f"api.chat_template: {error}") from None

    def _check_variables(self, names: Iterable[str]) -> None:
        """Refuse a variable that is not a client's to set.

        transformers takes its own options in the same way, and one of those is the template.
        """
        reserved = {"messages", *inspect.signature(self._hf.apply_chat_template).parameters}
        if refused := reserved.intersection(names):
            message = f"chat_template_kwargs: {min(refused)} cannot be set by a request"
            raise ChatTemplateError(message, "chat_template_kwargs")


def _load(folder: Path) -> PreTrainedTokenizerFast:
    if not any((folder / name).exists() for name in TOKENIZER_FILES):
        raise UserError(f"{folder} has no tokenizer.json")
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, mistral_format=False
        )
    except Exception as error:  # each kind of tokenizer fails in its own way
        raise UserError(f"cannot load the tokenizer in {folder}: {error}") from None
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        raise UserError(f"the tokenizer in {folder} cannot be run by the tokenizers library")
    return tokenizer
