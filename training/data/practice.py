"""Has the target write more text to train on, like the traffic's (Magpie, FastDraft)."""

import random
import uuid
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from datastore.records import Trace
from serving.core.outputs import BackgroundOutput
from serving.core.sampling_params import SamplingParams
from training.data.feature_cache import RunRequests, background_request

BATCH = 16
TEMPERATURE = 0.7  # of a reply to a stored prompt, which would otherwise be the stored reply
NEW_PROMPT_SHARE = 0.5
MAX_MESSAGE_TOKENS = 96  # of an invented user message
MIN_REPLY_TOKENS, MAX_REPLY_TOKENS = 32, 256  # bounds on the limit, which follows the stored reply


class Practice:
    """Each new trace has the tenant, sharing and age of the one that it was made from."""

    def __init__(self, run_requests: RunRequests, end_tokens: frozenset[int]) -> None:
        self._run_requests = run_requests
        self._end_tokens = end_tokens
        self._random = random.Random()

    def generate(self, training: Sequence[Trace]) -> list[tuple[Trace, Tensor]]:
        """Answer a batch of the train set's prompts again, or new prompts that start like them."""
        origins = self._random.sample(training, min(BATCH, len(training)))
        invented = self._invent_prompts(origins[: int(len(origins) * NEW_PROMPT_SHARE)])
        requests = []
        for origin in origins:
            length = len(origin.tokens) - origin.prompt_length
            limit = min(max(length, MIN_REPLY_TOKENS), MAX_REPLY_TOKENS)
            temperature = origin.temperature if origin.id in invented else TEMPERATURE
            prompt = invented.get(origin.id, origin.prompt)
            sampling = self._sampling(limit, max(temperature, origin.temperature))
            requests.append(background_request(uuid.uuid4().hex, origin, prompt, sampling))
        made = []
        outputs = self._run_requests(requests)
        for origin, request, output in zip(origins, requests, outputs, strict=True):
            if output:
                trace = replace(
                    origin,
                    id=request.id,
                    tokens=output.tokens,
                    prompt_length=len(request.prompt),
                    temperature=request.sampling.temperature,
                    seed=request.sampling.seed,
                )
                made.append((trace, output.features))
        return made

    def _invent_prompts(self, origins: Sequence[Trace]) -> dict[str, list[int]]:
        """Have the target write each prompt's last user message anew. Return them by trace id."""
        frames = [(origin, frame) for origin in origins if (frame := self._frame(origin.prompt))]
        requests = [
            background_request(
                uuid.uuid4().hex, origin, start, self._sampling(MAX_MESSAGE_TOKENS, 1)
            )
            for origin, (start, _) in frames
        ]
        outputs: list[BackgroundOutput | None] = self._run_requests(requests) if requests else []
        return {
            origin.id: output.tokens[:-1] + end
            for (origin, (_, end)), output in zip(frames, outputs, strict=True)
            if output and output.tokens[-1] in self._end_tokens
        }

    def _frame(self, prompt: list[int]) -> tuple[list[int], list[int]] | None:
        """Return a prompt up to the first words of its last message, and what follows that message.

        Chat templates close each message with an end token, and the last is followed by the reply's
        header. The user's header is taken to be as long. A prompt of another form gives None.
        """
        ends = [-1, *(index for index, token in enumerate(prompt) if token in self._end_tokens)]
        if len(ends) < 2:
            return None
        header_length = len(prompt) - ends[-1] - 1
        start = ends[-2] + 1 + header_length + 1
        return (prompt[:start], prompt[ends[-1] :]) if start < ends[-1] else None

    def _sampling(self, max_tokens: int, temperature: float) -> SamplingParams:
        seed = self._random.getrandbits(31)
        return SamplingParams(max_tokens, temperature, seed, stop_tokens=self._end_tokens)
