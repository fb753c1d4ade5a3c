"""The interface of a sampler, whether the logits are in main memory or on a GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from serving.core.outputs import Logprobs
from serving.core.tree import Tree

TOP_TOKENS = 8  # the most that `SamplerOutput.likeliest` returns


class SamplerOutput(Protocol):
    """What the target says after each row of one tree."""

    def token(self, row: int) -> int:
        """Return the token sampled after a row. The sequence must end with that row's branch."""

    def logprobs(self, row: int, token: int) -> Logprobs:
        """Return the model's own logprobs, before temperature, penalties and truncation."""

    def likeliest(self, row: int) -> dict[int, float]:
        """Return the likeliest next tokens, with roughly their probabilities at temperature 1."""


@dataclass(frozen=True)
class PendingSample:
    """Sampling that has been started. More work may be queued on the device before `wait`."""

    wait: Callable[[], Sequence[SamplerOutput]]  # gives one output for each tree
    device_tokens: Tensor | None = None  # the token after each row, if a GPU samples them


class Sampler(Protocol):
    def launch(self, trees: Sequence[Tree], logits: Tensor) -> PendingSample:
        """Start sampling. `logits` has the rows of each tree in turn."""
