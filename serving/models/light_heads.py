"""Release 0.1's module for trained heads that keep no cache."""

from conf import registry
from serving.models.draft.shapes import Shapes
from serving.spec_decode.baselines.light_heads.networks import DEPTH, LightHead, light_head_class

__all__ = ["DEPTH", "LIGHT_HEADS", "LightHead", "Shapes"]

LIGHT_HEADS = {name: light_head_class(name) for name in registry.LIGHT_HEADS}
