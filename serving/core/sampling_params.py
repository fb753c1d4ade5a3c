"""How a request's tokens are chosen, and when its reply ends."""

from dataclasses import dataclass, field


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
    bad_words: tuple[tuple[int, ...], ...] = ()  # sequences of tokens that the reply cannot hold
    # Special tokens give no text, apart from these.
    shown_special_tokens: dict[int, str] = field(default_factory=dict)
    keep_stop: bool = False  # the text ends with what stopped it
    grammar: str | None = None  # in llguidance's syntax
    logprobs: int | None = None  # how many alternatives to report beside each token
    prompt_logprobs: int | None = None  # likewise, for the prompt's tokens after the first
