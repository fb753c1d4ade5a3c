"""Release 0.1's name for `ProposerContext`."""

from serving.spec_decode.context import ProposerContext as Kit

__all__ = ["Kit"]
