"""Release 0.1's name for `SelfDraftProposer`."""

from serving.drafters.kit import Kit
from serving.drafters.source import Source
from serving.spec_decode.baselines.neural.self_draft import SPARE_PAGES, SelfDraftProposer

__all__ = ["SPARE_PAGES", "SelfSource"]


class SelfSource(SelfDraftProposer, Source):
    replays = False

    def __init__(self, kit: Kit) -> None:
        super().__init__(kit)
