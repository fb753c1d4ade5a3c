"""Names of release 0.1."""

from serving.spec_decode.baselines.neural.self_draft import SelfDraftProposer as SelfSource

__all__ = ["SelfSource"]
