"""Names of release 0.1."""

from serving.spec_decode.baselines.policies.tree_builder import RankedTokens as Offers
from serving.spec_decode.baselines.policies.tree_builder import TreeBuilder as Growth
from serving.spec_decode.baselines.policies.tree_builder import TreePolicy as Explorer
from serving.spec_decode.policy import Grown, Policy
from serving.spec_decode.policy import top_nodes as heaviest

__all__ = ["Explorer", "Grown", "Growth", "Offers", "Policy", "heaviest"]
