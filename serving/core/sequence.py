"""A request inside the engine: its tokens, its pages in the KV cache and its reply so far."""

import time
from collections.abc import Hashable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from datastore.records import Acceptance
from serving.core.outputs import FinishReason, Logprobs, RequestOutput, Timing, TokenScore
from serving.core.request import Request


class Detokenizer(Protocol):
    """Implemented in serving/tokenizer/detokenizer.py."""

    stop_string: str | None

    def push(self, token: int, may_stop: bool = True) -> bool: ...

    def take(self, final: bool) -> str: ...


class TokenConstraint(Protocol):
    """Implemented in serving/sampling/grammar.py. `branch` is draft tokens that follow `tokens`."""

    def mask(self, tokens: list[int], branch: tuple[int, ...] = ()) -> NDArray[np.bool]: ...

    def forced(self, tokens: list[int], branch: tuple[int, ...]) -> int | None: ...

    def possible(self, tokens: list[int], branch: tuple[int, ...], among: set[int]) -> set[int]: ...


class SequenceState:
    def __init__(
        self, request: Request, detokenizer: Detokenizer, grammar: TokenConstraint | None = None
    ) -> None:
        self.request = request
        self.sampling = request.sampling
        self.grammar = grammar
        # The prompt, and then the reply so far. A logged reply is prompt until it has been scored.
        self.tokens = [*request.prompt, *request.logged_reply[:-1]]
        self.prompt_length = len(self.tokens)
        self.finish: FinishReason | None = None
        self.error: str | None = None
        self.acceptance = Acceptance()
        self.prompt_logprobs: list[Logprobs] = []  # from the prompt's second token on
        self.reply_scores: list[TokenScore] = []  # of a logged reply's tokens
        self.cached_tokens = 0  # that the prefix cache held when it was first scheduled

        self.pages: list[int] = []  # its page table
        self.computed = 0  # tokens in the KV cache; never includes the newest
        self.prefix: list[Hashable] = []  # the prefix cache's serial for each full page

        self._arrived_at = time.monotonic()
        self.scheduled_at: float | None = None
        self._first_token_at: float | None = None

        self._detokenizer = detokenizer
        self._unsent_logprobs: list[Logprobs] = []
        self._sent_length = self.prompt_length
        self._next_output_at = 0.0

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def remaining(self) -> int:
        return self.sampling.max_tokens - self.generated

    @property
    def decoding(self) -> bool:
        """Whether prefill is over, so that only the newest token is missing from the cache."""
        return self.generated > 0 and self.computed == len(self.tokens) - 1

    @property
    def unscored(self) -> range:
        """The positions in the prefill whose logits are still needed, to score the next token."""
        if self.request.logged_reply:
            return range(len(self.request.prompt) - 1 + len(self.reply_scores), self.prompt_length)
        if self.sampling.prompt_logprobs is None:
            return range(0)
        return range(len(self.prompt_logprobs), self.prompt_length - 1)

    def end_logged_reply(self, is_likely: bool) -> None:
        """End a request whose logged reply has been prefilled, as if it had been generated."""
        self.tokens.append(self.request.logged_reply[-1])
        self.prompt_length = len(self.request.prompt)
        self.finish = "stop" if is_likely or self.request.trusts_reply else "unlikely"

    def append_token(self, token: int, logprobs: Logprobs | None) -> None:
        """Add the next token, and set `finish` if it ends the reply."""
        self.tokens.append(token)
        if self._first_token_at is None:
            self._first_token_at = time.monotonic()
        if logprobs:
            self._unsent_logprobs.append(logprobs)
        if token in self.sampling.stop_tokens:
            if self.sampling.keep_stop:
                self._detokenizer.push(token, may_stop=False)
            self.finish = "stop"
        elif self._detokenizer.push(token, may_stop=self.generated > self.sampling.min_tokens):
            self.finish = "stop"
        elif self.remaining == 0:
            self.finish = "length"

    def refuse(self, grammar_error: Exception) -> None:
        """End the request, because its grammar has failed."""
        self.finish = "refused"
        self.error = f"the reply's format cannot be followed: {grammar_error}"

    def take_output(self, interval: float) -> RequestOutput | None:
        """Return what has been generated since the last output, if it is time to send it.

        A stream's first token and every request's end go at once. Other tokens wait for `interval`
        seconds, since each chunk's trip to the client takes processor time from the passes.
        """
        tokens = self.tokens[self._sent_length :]
        now = time.monotonic()
        chunk_is_due = self.request.stream and tokens and now >= self._next_output_at
        if not (self.finish or chunk_is_due):
            return None
        logprobs, self._unsent_logprobs = self._unsent_logprobs, []
        is_first = self._sent_length == self.prompt_length
        self._sent_length = len(self.tokens)
        self._next_output_at = now + interval
        return RequestOutput(
            self.request.id,
            tokens,
            text=self._detokenizer.take(final=self.finish is not None),
            logprobs=logprobs,
            finish=self.finish,
            timing=self._timing(now) if self.finish else None,
            error=self.error,
            prompt_logprobs=self.prompt_logprobs if is_first else [],
            cached_tokens=self.cached_tokens,
            stop_string=self._detokenizer.stop_string,
        )

    def _timing(self, now: float) -> Timing | None:
        if self.scheduled_at is None or self._first_token_at is None:
            return None
        decode = now - self._first_token_at
        return Timing(
            queued=self.scheduled_at - self._arrived_at,
            prefill=self._first_token_at - self.scheduled_at,
            decode=decode,
            per_token=decode / (self.generated - 1) if self.generated > 1 else None,
        )
