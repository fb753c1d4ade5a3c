"""Constrains a structured reply to its grammar, with llguidance.

That is imported where it is used, so that deploy/gpu-check.sh runs without it.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Sequence
from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from serving.tokenizer.token_bytes import ByteVocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class GrammarError(ValueError):
    """A grammar does not compile, or cannot be followed any further."""


@lru_cache(maxsize=1024)
def rule_error(rule: str) -> str | None:
    """Return why the body of a rule does not compile, or None if it does."""
    from llguidance import LLMatcher

    error = LLMatcher.validate_grammar(f"start: {rule}")
    return _cause(error) if error else None


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise GrammarError(_cause(matcher.get_error()))


def _cause(error: str) -> str:
    """Put one of llguidance's errors on one line, without the grammar that it quotes."""
    lines = error.splitlines()
    # A pattern's error comes last, after a picture of the pattern.
    cause = next((line for line in lines if line.startswith("error: ")), "")
    message = re.sub(r"^at \d+\(\d+\): ", "", lines[0])[:300] + cause.removeprefix("error:")
    if message == "NoExtensionBias":
        return "no text can satisfy it, as when a schema refers only to itself"
    if limit := re.search(r"row has \d+ items; max is (\d+)", message):
        return (
            f"it has over {limit[1]} ways to go on from one place, as with about 500 optional"
            " properties in one object; make some required, or split the object"
        )
    return message


class MatcherCursor:
    """Moves a matcher forward along a reply, and out along its draft branches and back."""

    def __init__(self, matcher: LLMatcher, start: int) -> None:
        self._matcher = matcher
        self._consumed = start  # of the sequence's tokens
        self._branch: tuple[int, ...] = ()

    def at(self, tokens: list[int], branch: tuple[int, ...] = ()) -> LLMatcher:
        """Return the matcher, having moved it to the end of `tokens` and then of `branch`."""
        if self._consumed < len(tokens) or branch != self._branch:
            if self._branch:
                self._matcher.rollback(len(self._branch))
            self._matcher.consume_tokens([*tokens[self._consumed :], *branch])
            self._consumed = len(tokens)
            self._branch = branch
        return self._matcher


class Grammar:
    """Tracks one sequence's place in its grammar.

    Drafting has a matcher of its own: a matcher that reaches one of llguidance's limits fails for
    good, and a branch that was never taken must not fail the reply.
    """

    def __init__(self, matcher: LLMatcher, prompt_length: int, tokenizer: LLTokenizer) -> None:
        self._reply = MatcherCursor(matcher.deep_copy(), prompt_length)
        self._draft = MatcherCursor(matcher.deep_copy(), prompt_length)
        self._vocab_size = tokenizer.vocab_size
        self._eos = set(tokenizer.eos_tokens)

    def mask(self, tokens: list[int], branch: tuple[int, ...] = ()) -> NDArray[np.bool]:
        """Mark each token that may come next."""
        cursor = self._draft if branch else self._reply
        matcher = cursor.at(tokens, branch)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        _check(matcher)
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool)

    def forced(self, tokens: list[int], branch: tuple[int, ...]) -> int | None:
        """Return the next token, if the grammar leaves no choice of text."""
        forced = self._draft.at(tokens, branch).compute_ff_tokens()
        return forced[0] if forced else None

    def possible(self, tokens: list[int], branch: tuple[int, ...], among: set[int]) -> set[int]:
        """Keep the tokens that may come next, less end tokens, after which nothing is drafted."""
        matcher = self._draft.at(tokens, branch)
        return {token for token in among - self._eos if matcher.validate_tokens([token])}


class GrammarCompiler:
    """Compiles grammars for one vocabulary, on any thread."""

    def __init__(self, tokenizer: str, size: int, eos: Sequence[int]) -> None:
        """`tokenizer` is serialised, and `size` is the number of the model's logits."""
        self._serialised = tokenizer
        self._size = size
        self._eos = list(eos)
        self._matcher = lru_cache(maxsize=16)(self._compile)

    def __reduce__(self) -> tuple[object, ...]:
        return GrammarCompiler, (self._serialised, self._size, self._eos)

    def __call__(self, grammar: str, prompt_length: int) -> Grammar:
        return Grammar(self._matcher(grammar), prompt_length, self._tokenizer)

    def warm_up(self) -> None:
        """Prepare the vocabulary on a thread, as the first grammar would stall streams for that."""
        if self._eos:
            threading.Thread(target=lambda: self._tokenizer, name="vocabulary").start()

    def _compile(self, grammar: str) -> LLMatcher:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()
        _check(matcher)
        return matcher

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        """Give llguidance each token's bytes.

        Reading tokenizer.json itself, it would take any added token in angle brackets, such as
        <tool_call>, for a special token that is no text.
        """
        if not self._eos:
            raise GrammarError("this model has no end token")
        vocabulary = ByteVocabulary(self._serialised, self._size, literal=True)

        class ByteTokenizer(SimpleNamespace):
            def __call__(self, text: bytes) -> list[int]:
                return list(vocabulary.encode(text))

        wrapped: Any = ByteTokenizer(
            eos_token_id=self._eos[0],
            bos_token_id=None,
            tokens=vocabulary.token_bytes,
            special_token_ids=sorted({*vocabulary.special_ids, *self._eos}),
        )
        from llguidance import LLTokenizer, TokenizerWrapper

        return LLTokenizer(TokenizerWrapper(wrapped), self._size, self._eos)
