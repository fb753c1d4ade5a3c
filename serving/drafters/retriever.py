"""Names of release 0.1."""

from serving.spec_decode.baselines.retrieval.base import Continuations
from serving.spec_decode.baselines.retrieval.base import RetrievalProposer as Retriever

__all__ = ["Continuations", "Retriever"]
