"""A request inside the engine: its tokens, its place in the cache and its reply so far."""

import time
from collections.abc import Hashable

from datastore.records import Acceptance
from serving.engine.messages import Event, FinishReason, Logprobs, Request, Timing
from serving.engine.sampler import Scores, logprobs, sample
from serving.engine.text import Decode, TextStream


class Job:
    def __init__(self, request: Request, decode: Decode) -> None:
        self.request, self.sampling = request, request.sampling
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
        self._text = TextStream(decode, self.sampling.stop, context)
        self._logprobs: list[Logprobs] = []
        self._reported = self.prompt_length

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def remaining(self) -> int:
        return self.sampling.max_tokens - self.generated

    @property
    def decoding(self) -> bool:
        return self.generated > 0 and self.computed == len(self.tokens) - 1

    def extend(self, logits: Scores) -> int:
        """Samples the next token, and notes whether it ends the reply."""
        token = sample(logits, self.sampling, self.tokens, self.prompt_length)
        self.tokens.append(token)
        self._first_token = self._first_token or time.monotonic()
        if self.sampling.logprobs is not None:
            self._logprobs.append(logprobs(logits, token, self.sampling.logprobs))
        may_stop = self.generated > self.sampling.min_tokens
        if token in self.sampling.stop_tokens or self._text.push(token, may_stop):
            self.finish = "stop"
        elif self.remaining == 0:
            self.finish = "length"
        return token

    def event(self) -> Event | None:
        tokens = self.tokens[self._reported :]
        if not self.finish and not (self.request.stream and tokens):
            return None
        chosen, self._logprobs, self._reported = self._logprobs, [], len(self.tokens)
        text, timing = self._text.take(self.finish is not None), None
        if self.finish and self.started and self._first_token:
            timing = Timing(
                self.started - self._arrived,
                self._first_token - self.started,
                time.monotonic() - self._first_token,
            )
        return Event(self.request.id, tokens, text, chosen, self.finish, timing, self.error)
