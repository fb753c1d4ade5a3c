"""Names of release 0.1."""

from serving.core.tree import Node, Tree

__all__ = ["Node", "Tree"]
