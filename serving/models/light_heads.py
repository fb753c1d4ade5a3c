"""Names of release 0.1."""

from serving.models.draft.shapes import Shapes
from serving.spec_decode.baselines.light_heads.networks import DEPTH, LIGHT_HEADS, LightHead

__all__ = ["DEPTH", "LIGHT_HEADS", "LightHead", "Shapes"]
