"""A request inside the engine: its tokens, its place in the cache and its reply so far."""

import time
from collections.abc import Hashable

from datastore.records import Acceptance
from serving.core.request import FinishReason, Logprobs, Request, RequestOutput, Timing
from serving.sampling.grammar import Grammar, GrammarError
from serving.tokenizer.detokenizer import Decode, IncrementalDetokenizer


class SequenceState:
    def __init__(self, request: Request, decode: Decode, grammar: Grammar | None = None) -> None:
        self.request, self.sampling, self.grammar = request, request.sampling, grammar
        self.tokens = list(request.prompt)
        self.prompt_length = len(request.prompt)
        self.finish: FinishReason | None = None
        self.error: str | None = None
        self.acceptance = Acceptance()

        self.pages: list[int] = []
        self.computed = 0  # tokens in the cache; never includes the newest
        self.prefix: list[Hashable] = []  # the prefix cache's name for each full page

        self._arrived = time.monotonic()
        self.started: float | None = None
        self._first_token: float | None = None
        context = request.prompt[-8:] if request.continues_prompt else []
        self._text = IncrementalDetokenizer(
            decode, self.sampling.stop, context, self.sampling.keep_stop
        )
        self._logprobs: list[Logprobs] = []
        self._reported, self._next_event = self.prompt_length, 0.0

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def remaining(self) -> int:
        return self.sampling.max_tokens - self.generated

    @property
    def decoding(self) -> bool:
        return self.generated > 0 and self.computed == len(self.tokens) - 1

    def extend(self, token: int, logprobs: Logprobs | None) -> None:
        """Adds the next token, and notes whether it ends the reply."""
        self.tokens.append(token)
        self._first_token = self._first_token or time.monotonic()
        if logprobs:
            self._logprobs.append(logprobs)
        may_stop = self.generated > self.sampling.min_tokens
        ends = token in self.sampling.stop_tokens
        if ends and self.sampling.keep_stop:
            self._text.push(token, may_stop=False)
        if ends or self._text.push(token, may_stop):
            self.finish = "stop"
        elif self.remaining == 0:
            self.finish = "length"

    def refuse(self, error: GrammarError) -> None:
        self.finish, self.error = "refused", f"the reply's format cannot be followed: {error}"

    def event(self, interval: float) -> RequestOutput | None:
        """A stream's first token and its end go at once. The rest wait out the interval, since a
        chunk's trip to the client takes processor time from the passes."""
        tokens, now = self.tokens[self._reported :], time.monotonic()
        if not self.finish and not (self.request.stream and tokens and now >= self._next_event):
            return None
        self._next_event = now + interval
        chosen, self._logprobs, self._reported = self._logprobs, [], len(self.tokens)
        text, timing = self._text.take(self.finish is not None), None
        if self.finish and self.started and self._first_token:
            timing = Timing(
                self.started - self._arrived,
                self._first_token - self.started,
                decode := now - self._first_token,
                decode / (self.generated - 1) if self.generated > 1 else None,
            )
        return RequestOutput(self.request.id, tokens, text, chosen, self.finish, timing, self.error)
