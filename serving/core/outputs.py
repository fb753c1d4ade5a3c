"""What the engine returns for a request."""

from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

FinishReason = Literal[
    "stop",
    "length",
    "abort",
    "error",  # the engine failed
    "refused",  # the request's own grammar could not be followed
    "lost",  # the engine's process ended
    "unlikely",  # the target would hardly have written the request's logged reply
]


@dataclass(frozen=True)
class Logprobs:
    chosen: float
    top: list[tuple[int, float]]
    rank: int | None = None  # of the chosen token, from 1; only for a prompt's tokens


@dataclass(frozen=True)
class TokenScore:
    """What the target makes of one token of a logged reply."""

    excess: float  # its logit's gap to the highest, less the mean gap of a token that is sampled
    variance: float  # of a sampled token's gap
    likeliest: dict[int, float]  # the target's top tokens there


@dataclass(frozen=True)
class Timing:
    """Seconds spent in each stage."""

    queued: float
    prefill: float
    decode: float
    per_token: float | None  # after the first


@dataclass(frozen=True)
class RequestOutput:
    """The tokens and text that a request has gained since its last output."""

    id: str
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    logprobs: list[Logprobs] = field(default_factory=list)
    finish: FinishReason | None = None
    timing: Timing | None = None
    error: str | None = None
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # only in the first output
    cached_tokens: int = 0  # of the prompt, that came from the prefix cache
    stop_string: str | None = None  # the one that ended the reply


@dataclass(frozen=True)
class BackgroundOutput:
    """The result of a request of the trainer's."""

    tokens: list[int]  # the prompt, and then the reply
    features: Tensor  # as a trace has them
