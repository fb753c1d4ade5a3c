"""Names of release 0.1."""

from serving.spec_decode.baselines.retrieval.retriever import Continuations, Retriever

__all__ = ["Continuations", "Retriever"]
