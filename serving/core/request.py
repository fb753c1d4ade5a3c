"""What goes into the engine and what comes out."""

from dataclasses import dataclass, field
from typing import Literal

from conf.schema import DEFAULT_TENANT

# The last three fail it: by the engine's fault, by its own, and for want of an engine.
FinishReason = Literal["stop", "length", "abort", "error", "refused", "lost"]


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int = 16
    temperature: float = 0.0
    seed: int = 0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    keep_stop: bool = False  # the text ends with what stopped it
    grammar: str | None = None  # in llguidance's syntax
    logprobs: int | None = None  # how many alternatives to report beside each token


@dataclass(frozen=True)
class Request:
    id: str
    prompt: list[int]
    sampling: SamplingParams
    stream: bool = False
    speculate: bool = True
    learn: bool = True
    tenant: str = DEFAULT_TENANT
    shared: bool = True  # the drafter that all tenants use may learn from it
    conversation: int = 0
    cache_salt: str = ""
    continues_prompt: bool = False  # the reply's text runs on from the prompt's, spaces and all
    prediction: tuple[int, ...] = ()  # what the client expects of the reply


@dataclass(frozen=True)
class Logprobs:
    chosen: float
    top: list[tuple[int, float]]


@dataclass(frozen=True)
class Timing:
    """Seconds spent in each stage."""

    queued: float
    prefill: float
    decode: float
    per_token: float | None  # after the first


@dataclass(frozen=True)
class RequestOutput:
    """What a request gained since its last event."""

    id: str
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    logprobs: list[Logprobs] = field(default_factory=list)
    finish: FinishReason | None = None
    timing: Timing | None = None
    error: str | None = None
