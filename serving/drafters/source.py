"""Names of release 0.1."""

from torch import Tensor

from serving.spec_decode.proposer import Proposal, Proposer

Source = Proposer


class Opinion(Proposal):
    def __init__(
        self, chances: dict[int, float], grade: int = 0, state: Tensor | None = None
    ) -> None:
        super().__init__(chances, grade, state)
