"""Names of release 0.1."""

from serving.spec_decode.context import ProposerContext as Kit

__all__ = ["Kit"]
