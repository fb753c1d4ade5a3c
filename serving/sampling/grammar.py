"""Which tokens a structured reply may go on with, by llguidance."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from serving.tokenizer.token_bytes import ByteVocabulary


class GrammarError(ValueError):
    pass


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise GrammarError(matcher.get_error().partition("\n")[0][:300])


class Cursor:
    """A matcher that follows a reply, and steps along its drafted branches and back."""

    def __init__(self, matcher: LLMatcher, start: int) -> None:
        self._matcher, self._read = matcher, start
        self._branch: tuple[int, ...] = ()

    def at(self, tokens: list[int], branch: tuple[int, ...] = ()) -> LLMatcher:
        if self._read < len(tokens) or branch != self._branch:
            if self._branch:
                self._matcher.rollback(len(self._branch))
            self._matcher.consume_tokens([*tokens[self._read :], *branch])
            self._read, self._branch = len(tokens), branch
        return self._matcher


class Grammar:
    """One job's. Drafting has a matcher of its own: one that reaches a limit fails for good, and
    a branch that was never taken must not fail the reply."""

    def __init__(self, matcher: LLMatcher, prompt_length: int, tokenizer: LLTokenizer) -> None:
        self._judge, self._scout = (Cursor(matcher.deep_copy(), prompt_length) for _ in range(2))
        self._size, self._ends = tokenizer.vocab_size, set(tokenizer.eos_tokens)

    def mask(self, tokens: list[int], branch: tuple[int, ...] = ()) -> NDArray[np.bool]:
        """True for each token that may come next."""
        matcher = (self._scout if branch else self._judge).at(tokens, branch)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        _check(matcher)
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool)

    def forced(self, tokens: list[int], branch: tuple[int, ...]) -> int | None:
        return next(iter(self._scout.at(tokens, branch).compute_ff_tokens()), None)

    def possible(self, tokens: list[int], branch: tuple[int, ...], among: set[int]) -> set[int]:
        """Without the end tokens, as nothing is drafted after one."""
        matcher = self._scout.at(tokens, branch)
        return {token for token in among - self._ends if matcher.validate_tokens([token])}


class GrammarCompiler:
    """Compiles grammars for one vocabulary, on any thread."""

    def __init__(self, tokenizer: str, size: int, eos: Sequence[int]) -> None:
        self._source, self._size, self._eos = tokenizer, size, list(eos)
        self._matcher = lru_cache(maxsize=16)(self._compile)

    def __call__(self, grammar: str, prompt_length: int) -> Grammar:
        return Grammar(self._matcher(grammar), prompt_length, self._tokenizer)

    def _compile(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()
        _check(matcher)
        return matcher

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        """Not from tokenizer.json, where llguidance takes any added token in angle brackets, such
        as <tool_call>, for one that is no text."""
        if not self._eos:
            raise GrammarError("this model has no end token")
        lexicon = ByteVocabulary(self._source, self._size, literal=True)

        class Pieces(SimpleNamespace):
            def __call__(self, text: bytes) -> list[int]:
                return list(lexicon.encode(text))

        pieces: Any = Pieces(
            eos_token_id=self._eos[0],
            bos_token_id=None,
            tokens=lexicon.token_bytes,
            special_token_ids=sorted({*lexicon.special_ids, *self._eos}),
        )
        return LLTokenizer(TokenizerWrapper(pieces), self._size, self._eos)
