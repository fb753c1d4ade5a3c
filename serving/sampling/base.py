"""What the engine may learn from a pass, wherever its logits are."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from serving.core.request import Logprobs
from serving.core.tree import Tree

TOP_TOKENS = 8


class SamplerOutput(Protocol):
    """For the rows of one tree."""

    def token(self, row: int) -> int:
        """The token drawn after a row. Ask once the job's tokens end with that row's branch."""

    def logprobs(self, row: int, token: int) -> Logprobs:
        """Of the model's own distribution, before temperature, penalties and truncation."""

    def likeliest(self, row: int) -> dict[int, float]:
        """At most LIKELIEST next tokens, with about their chances at temperature 1."""


# Takes the trees and their rows' logits. A device's sampler also hands its draws to the callback,
# as a tensor, before it waits for them.
Sampler = Callable[[Sequence[Tree], Tensor, Callable[[Tensor], None]], Sequence[SamplerOutput]]
