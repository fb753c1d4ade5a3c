"""Release 0.1's name for `RetrievalProposer`."""

from serving.drafters.kit import Kit
from serving.drafters.source import Source
from serving.spec_decode.baselines.retrieval.base import Continuations, RetrievalProposer

__all__ = ["Continuations", "Retriever"]


class Retriever(RetrievalProposer, Source):
    def __init__(self, kit: Kit) -> None:
        super().__init__(kit)
