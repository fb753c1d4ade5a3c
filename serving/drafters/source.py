"""Release 0.1's names for `Proposer` and `Proposal`."""

from torch import Tensor

from serving.spec_decode.proposer import Proposal, Proposer


class Source(Proposer):
    replays = True  # `bench` may run it on recorded replies, unless a subclass says otherwise
    mode = 1  # the one of its `modes` that this step uses

    def begin_step(self, mode: int) -> None:
        self.mode = mode


class Opinion(Proposal):
    def __init__(
        self, chances: dict[int, float], grade: int = 0, state: Tensor | None = None
    ) -> None:
        super().__init__(chances, grade, state)
